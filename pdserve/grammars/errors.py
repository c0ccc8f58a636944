"""The error that any stage of structured output raises for a client's grammar."""


class GrammarError(Exception):
    """The grammar is invalid or too complex, or it does not allow a token. The message is for the client."""
