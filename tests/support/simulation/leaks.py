"""What a core may still hold when all is over: cached pages, and an empty record of each open session."""


def leaks(node):
    core = node.core
    ledger, scheduler, sender, receiver, load = core.ledger, core.scheduler, core.sender, core.receiver, core.load()
    sessions = {session for session in node.connections if session.open}
    unheard = node.world.faults["drop of Ask"] + node.world.faults["drop of Abort"]
    left = {
        "legs": node.legs,
        "requests": load.requests or load.waiting_tokens,
        "held pages": ledger.held or any(ledger._holds),
        "quarantined pages": ledger.quarantined,
        "pages listed twice": len({*ledger._free, *ledger._evictable}) != ledger.capacity,
        "free pages in the cache": ledger.index._keys.keys() != ledger._evictable.keys(),
        "writers": node.pool.writers or node.pool.sources or node.transfers,
        "sequences": scheduler.waiting or scheduler.running or scheduler.reserved or scheduler._live,
        "guests": sender.guests,
        "sender's attempts": sender.attempts or sender._claims or sender._begun or any(sender._queues.values()),
        "sender's sessions": {*sender._queues, *sender._seen} - sessions,
        "attempt numbers": any(len(seen._edges) > 2 * (1 + unheard) for seen in sender._seen.values()),
        "remembered rooms": sender._rejected._rooms,
        "receiver's attempts": receiver.rooms or receiver._begun or receiver.quarantine,
        "receiver's sessions": receiver._sessions.keys() - sessions,
        "peers": any(p.session not in sessions or p.attempts or p.untold for p in receiver._peers.values()),
    }
    return [name for name, some in left.items() if some]
