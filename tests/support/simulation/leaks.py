"""What a core may still hold when all is over: cached pages, and an empty record of each open session."""

from pdserve.scheduler.speculation.model_proposer import ModelProposer


def leaks(node):
    """The names of the things that a worker at rest still holds, and should not."""
    core = node.core
    scheduler, sender, receiver = core.scheduler, core.sender, core.receiver
    allocators = core.ledger.all_allocators.values()
    proposer = scheduler.proposer
    load = core.load()
    sessions = {session for session in node.connections if session.is_open}
    unheard = node.world.faults["drop of Ask"] + node.world.faults["drop of Abort"]
    left = {
        "legs": node.legs,
        "requests": load.num_requests or load.num_waiting_tokens,
        "held pages": any(allocator.num_held or any(allocator._ref_counts) for allocator in allocators),
        "quarantined pages": any(allocator.num_quarantined for allocator in allocators),
        "pages listed twice": any(
            len({*allocator._free, *allocator._evictable}) != allocator.capacity for allocator in allocators
        ),
        "free pages in the cache": any(
            allocator.prefix_index._hash_of.keys() != allocator._evictable.keys() for allocator in allocators
        ),
        "writers": node.pool.writers or node.pool.sources or node.transfers,
        "sequences": scheduler.waiting or scheduler.running or scheduler.reserved or scheduler._by_request,
        "sequences to preempt": scheduler._to_preempt,
        "drafting": scheduler._pending_drafts
        or (isinstance(proposer, ModelProposer) and (proposer._acceptance or proposer._undrafted)),
        "pauses": core.has_pauses,
        "sender's requests": sender.requests or sender._migrations,
        "sender's attempts": sender.attempts
        or sender._room_owners
        or sender._under_way
        or any(sender._queues.values()),
        "sender's sessions": {*sender._queues, *sender._seen_attempts} - sessions,
        "attempt numbers": any(len(seen._edges) > 2 * (1 + unheard) for seen in sender._seen_attempts.values()),
        "remembered rooms": sender._rejected_rooms._rooms,
        "receiver's attempts": receiver.rooms or receiver._under_way or receiver.quarantine,
        "receiver's sessions": receiver._peers.keys() - sessions,
        "peers": receiver._pairing or any(peer.attempts for peer in receiver._peers.values()),
    }
    return [name for name, some in left.items() if some]
