"""Sends each logit bias of a step once to a rank in another process, however many of its sequences have it."""

from msgspec.structs import replace

from pdserve.runner.commands import StepInput


def set_apart(work: StepInput) -> StepInput:
    """Moves the biases from the draws to `Work.biases`."""
    draws = list(work.draws)
    draws_by_bias: dict[bytes, list[int]] = {}
    for index, (draw, choices) in enumerate(work.draws):
        if bias := draw.params.packed_bias:
            draws_by_bias.setdefault(bias, []).append(index)
            draws[index] = draw._replace(params=replace(draw.params, logit_bias=b"")), choices
    return replace(work, draws=draws, biases=list(draws_by_bias.items())) if draws_by_bias else work


def put_back(work: StepInput) -> StepInput:
    """The reverse of `set_apart`."""
    if not work.biases:
        return work
    draws = list(work.draws)
    for bias, indexes in work.biases:
        for index in indexes:
            draw, choices = draws[index]
            draws[index] = draw._replace(params=replace(draw.params, logit_bias=bias)), choices
    return replace(work, draws=draws, biases=[])
