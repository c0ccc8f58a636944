"""What a core may still hold when all is over: cached pages, and an empty record of each open session."""


def leaks(node):
    core = node.core
    stocks, scheduler, sender, receiver, load = (
        core.ledger.values(),
        core.scheduler,
        core.sender,
        core.receiver,
        core.load(),
    )
    sessions = {session for session in node.connections if session.is_open}
    unheard = node.world.faults["drop of Ask"] + node.world.faults["drop of Abort"]
    left = {
        "legs": node.legs,
        "requests": load.num_requests or load.num_waiting_tokens,
        "held pages": any(stock.num_held or any(stock._holds) for stock in stocks),
        "quarantined pages": any(stock.num_quarantined for stock in stocks),
        "pages listed twice": any(len({*stock._free, *stock._evictable}) != stock.capacity for stock in stocks),
        "free pages in the cache": any(stock.prefix_index._keys.keys() != stock._evictable.keys() for stock in stocks),
        "writers": node.pool.writers or node.pool.sources or node.transfers,
        "sequences": scheduler.waiting or scheduler.running or scheduler.reserved or scheduler._live,
        "sequences that yield": scheduler._yielding,
        "holds": core._holds or core._unanswered,
        "guests": sender.requests or sender._moves,
        "sender's attempts": sender.attempts or sender._claims or sender._begun or any(sender._queues.values()),
        "sender's sessions": {*sender._queues, *sender._seen} - sessions,
        "attempt numbers": any(len(seen._edges) > 2 * (1 + unheard) for seen in sender._seen.values()),
        "remembered rooms": sender._rejected._rooms,
        "receiver's attempts": receiver.rooms or receiver._begun or receiver.quarantine,
        "receiver's sessions": receiver._sessions.keys() - sessions,
        "peers": receiver._lobbies or any(peer.attempts for peer in receiver._sessions.values()),
    }
    return [name for name, some in left.items() if some]
