"""Structured output: from a client's JSON schema, regex, EBNF or structural tag to the mask of each next token.

1. `frontend/` checks what was asked for, and parses it into the one form of `ir.py`.
2. A backend, `llguidance/`, `xgrammar/` or `outlines/`, translates that into its own source. `interface.py` says what
   one does, and `backends.py` opens one by name. It knows the tokenizer only as a `vocabulary.py`.
3. `sandbox/` runs both steps for the HTTP process, in forks with limits on time and memory. If they fail,
   `relaxation.py` finds the keywords of a schema that are the cause.
4. `engine/grammar_manager.py` loads the result, and computes each sequence's masks beside the step loop.
   `forced_tokens.py` finds in a mask the token to propose as a draft, where the grammar leaves no choice of text.
"""
