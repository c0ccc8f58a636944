import msgspec

from pdserve.runner import biases
from pdserve.runner.commands import StepInput
from pdserve.sampling.params import SampleRequest, SamplingParams


def test_a_bias_crosses_to_another_rank_once_for_all_the_choices_that_have_it():
    long = SamplingParams(9, logit_bias=tuple((token, 1.0) for token in range(30_000)))
    params = [long] * 30 + [SamplingParams(9), SamplingParams(9, logit_bias=((1, 2.0),))] + [long] * 30
    work = StepInput([], [], [], [(SampleRequest(row, each, 0, row, 1, 1, []), 1) for row, each in enumerate(params)])
    sent = msgspec.msgpack.encode(biases.set_apart(work))
    assert len(sent) < 1.1 * len(long.packed_bias)
    assert biases.put_back(msgspec.msgpack.decode(sent, type=StepInput)) == work
