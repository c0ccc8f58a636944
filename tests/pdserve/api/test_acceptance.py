"""The figures of speculative decoding in a response."""

from pdserve.api.acceptance import Acceptance, acceptance_fields
from pdserve.ipc.request import Verification


def after(*verifications):
    """A choice's counts after a token with each of these."""
    acceptance = Acceptance()
    for verification in verifications:
        acceptance.add_token(verification)
    return acceptance


def test_steps_with_and_without_drafts_count_alike():
    acceptance = after(None, Verification(4, 3), None, None, None, None, Verification(2, 0), Verification(2, 1), None)
    assert acceptance_fields([acceptance]) == {
        "spec_verify_ct": 5,
        "spec_accept_length": 9 / 5,
        "spec_accept_rate": 4 / 8,
        "spec_num_proposed_drafts": 8,
        "spec_num_correct_drafts": 4,
        "spec_correct_drafts_histogram": [3, 1, 0, 1],
    }


def test_drafts_beyond_a_stop_string_do_not_count_as_accepted():
    fields = acceptance_fields([after(None, Verification(5, 5), None)])
    assert (fields["spec_correct_drafts_histogram"], fields["spec_accept_length"]) == ([1, 1], 1.5)


def test_choices_add_up_and_one_without_tokens_says_nothing():
    fields = acceptance_fields([after(None, None), after(), after(None, Verification(1, 1), None)])
    assert (fields["spec_correct_drafts_histogram"], fields["spec_accept_rate"]) == ([3, 1], 1.0)
    assert acceptance_fields([after()]) == {}
