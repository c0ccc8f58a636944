"""What a client sees of one leg of a request."""

from tests.support.simulation.model import expected


class Leg:
    def __init__(self, request, node, partner):
        self.request, self.node, self.partner = request, node, partner  # the partner is an address, or None
        self.tokens = {
            request.first_choice + at: list(request.resumed_tokens) for at in range(request.params.num_choices)
        }
        self.failed, self.failure, self.migration = False, None, None
        self.unfinished = set(self.tokens)
        node.legs[request.id] = self

    def output(self, output):
        assert output.choice in self.unfinished, "ended twice: a token follows the end of its choice"
        tokens = self.tokens[output.choice]
        tokens.append(output.token.id)
        whole = len(self.request.resumed_tokens) + 1 if self.request.is_sender else self.request.params.max_new_tokens
        assert bool(output.finish_reason) == (len(tokens) == whole), "wrong text: it has the wrong length"
        if output.finish_reason:
            self.stop(output.choice)

    def stop(self, choice):
        self.unfinished.discard(choice)
        if not self.unfinished:
            del self.node.legs[self.request.id]

    def fail(self, failure):
        """With no failure, its worker is dead or refused it."""
        self.failed, self.failure = True, failure
        del self.node.legs[self.request.id]

    def check_text(self):
        for choice, tokens in () if self.request.fake_transfer else self.tokens.items():
            assert tokens == expected(self.request, choice, len(tokens)), "wrong text"
