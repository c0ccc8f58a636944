"""Checks a peer's messages before their page numbers, ranges and token ids are used."""

from pdserve.handover.protocol.messages import Commit, Grant, LandedRange
from pdserve.handover.protocol.rank_paths import PathKey, rank_paths
from pdserve.ipc.request import EngineRequest
from pdserve.sampling.params import PACKED_LOGPROB
from pdserve.state.layout import NUM_HIDDEN_STATES, CacheGroup, Extent, StateLayout, pages_for

COPIED_AHEAD = (CacheGroup.FULL, CacheGroup.DRAFT)

# What a sender checks.


def is_valid_grant(grant: Grant, sender: StateLayout, receiver: StateLayout, request: EngineRequest) -> bool:
    """Whether a grant has one valid extent for each cache group that must cross, and at most one for each that may."""
    num_tokens = request.num_prefill_tokens
    num_draft_tokens = num_tokens - receiver.has_draft_head  # a head's last position takes the next token
    granted = [extent.cache_group for extent in grant.wanted]
    required = receiver.cache_groups
    optional = receiver.draft_cache_groups if sender.has_drafter_of(receiver) else []
    if request.migration is not None and not request.migration.is_cutover:
        # The copy ahead of a cutover brings only full pages of full attention and of a drafter, if any are lacking.
        num_tokens = num_draft_tokens = (num_tokens - 1) // receiver.page_size * receiver.page_size
        required = []
        optional = [group for group in (*receiver.cache_groups, *optional) if group in COPIED_AHEAD]
    if granted != required + [cache_group for cache_group in optional if cache_group in granted]:
        return False
    return all(
        _is_valid_extent(extent, receiver, num_draft_tokens if extent.cache_group.is_draft else num_tokens)
        for extent in grant.wanted
    )


def _is_valid_extent(extent: Extent, layout: StateLayout, num_tokens: int) -> bool:
    """Whether an extent runs from a page edge to the end of the state, in distinct pages of the receiver's pool."""
    page_size = layout.tokens_per_page(extent.cache_group)
    first_needed = layout.first_needed_token(extent.cache_group, num_tokens)
    stop = 1 if extent.cache_group.is_single_page else num_tokens
    if not first_needed <= extent.start < extent.stop == stop:
        return False
    if extent.start != first_needed and extent.start % page_size:  # only a window may begin within a page
        return False
    num_pages = pages_for(stop, page_size) - extent.start // page_size
    if not len(set(extent.pages)) == len(extent.pages) == num_pages:
        return False
    return all(0 <= page < layout.num_pages(extent.cache_group) for page in extent.pages)


# What a receiver checks.


def committed_extents(granted: list[Extent], commit: Commit, page_size: int) -> list[Extent]:
    """The parts of a grant that a commit must cover: all of the target's, and as much of the drafter's as it claims."""
    extents = []
    for extent in granted:
        if extent.cache_group is CacheGroup.DRAFT:
            if commit.num_draft_tokens > extent.start:
                extents.append(extent.cut(extent.start, min(commit.num_draft_tokens, extent.stop), page_size))
        elif extent.cache_group is not CacheGroup.HIDDEN or commit.has_hidden_states:
            extents.append(extent)
    return extents


def has_valid_draft_state(commit: Commit, granted: list[Extent], request: EngineRequest) -> bool:
    """Whether a commit claims only draft state that was granted, and hidden states that a head can go on from."""
    stops = {extent.cache_group: extent.stop for extent in granted}
    if commit.num_draft_tokens > stops.get(CacheGroup.DRAFT, 0):
        return False
    if not commit.has_hidden_states:
        return True
    if CacheGroup.DRAFT not in stops:  # the receiver's prefix cache has all but the last position
        return CacheGroup.HIDDEN in stops
    return CacheGroup.HIDDEN in stops and request.num_prefill_tokens - commit.num_draft_tokens <= NUM_HIDDEN_STATES


def granted_by_path(granted: list[Extent], sender: StateLayout, receiver: StateLayout) -> dict[PathKey, Extent]:
    """The tokens that each rank path must bring."""
    by_cache_group = {extent.cache_group: extent for extent in granted}
    by_path = {}
    for key, path in rank_paths(sender, receiver).items():
        cache_group = receiver.components[path.component].state.cache_group
        if cache_group in by_cache_group:
            by_path[key] = by_cache_group[cache_group]
    return by_path


def is_within_grant(ranges: list[LandedRange], granted: dict[PathKey, Extent]) -> bool:
    """Whether each of these ranges has tokens, and only such as its rank path must bring."""
    for each in ranges:
        extent = granted.get(each.path_key)
        if extent is None or not extent.start <= each.start < each.stop <= extent.stop:
            return False
    return True


def is_complete_commit(commit: Commit, granted: dict[PathKey, Extent], request: EngineRequest, vocab_size: int) -> bool:
    """Whether a commit covers exactly these extents, and has all that the request asks of its prefill."""
    return _tile_exactly(commit.ranges, granted) and _has_valid_samples(commit, request, vocab_size)


def _tile_exactly(ranges: list[LandedRange], extents: dict[PathKey, Extent]) -> bool:
    """Whether the ranges of each rank path cover its extent, with no gap, overlap or excess."""
    covered_up_to = {key: extent.start for key, extent in extents.items()}
    for each in sorted(ranges, key=lambda each: each.start):
        if covered_up_to.get(each.path_key) != each.start or each.stop <= each.start:
            return False
        covered_up_to[each.path_key] = each.stop
    return all(covered_up_to[key] == extent.stop for key, extent in extents.items())


def _has_valid_samples(commit: Commit, request: EngineRequest, vocab_size: int) -> bool:
    """Whether a commit has a token of the vocabulary for each choice, and exactly the logprobs that are asked for."""
    params = request.params
    num_tokens = params.num_choices if request.migration is None else 0
    num_prompt_logprobs = len(params.prompt_logprob_rows(len(request.prompt))) * params.logprobs_per_token
    if len(commit.tokens) != num_tokens or len(commit.prompt_logprobs) != num_prompt_logprobs * PACKED_LOGPROB.size:
        return False
    return all(
        len(token.packed_top_logprobs) == (params.top_logprobs or 0) * PACKED_LOGPROB.size
        and len(token.packed_requested_logprobs) == len(params.logprob_ids) * PACKED_LOGPROB.size
        and token.is_within(vocab_size)
        for token in commit.tokens
    )
