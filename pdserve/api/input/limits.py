"""What one request may ask for, and the check that a body passes before it is parsed."""

import numpy as np

from pdserve.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_RESUME_LOG_BYTES = 256 << 20
MAX_RESUME_LOG_LINES = 1 << 20
MAX_DEPTH = 100
MAX_VALUES = 1 << 22  # in a body
MAX_COMPOUNDS = 1 << 18  # lists, objects and strings in a body, which cost ten times what a number does once parsed
MAX_SEQUENCES = 4096  # prompts times choices
MAX_CHOICES = 128
MAX_NEW_TOKENS = 1 << 22  # prompts times choices times max_tokens
MAX_LOGPROBS = 1 << 22  # those new tokens times the logprobs of each
MAX_CONTEXT_TOKENS = 1 << 24  # prompt tokens times choices, since each choice has its own list of them
MAX_ECHO_BYTES = 64 << 20  # the text of all prompts times choices
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_STOP_TOKENS = 1024
MAX_BIASES = 1 << 15
MAX_TOP_LOGPROBS = 128
MAX_LOGPROB_IDS = 1024
MAX_PROMPT_LOGPROBS = 1 << 20  # in a body, alternatives included. A prompt's must fit one message between workers.
MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_GRAMMARS = 64  # different ones, in a body

SLICE_BYTES = 1 << 16
STRUCTURE = b'"[]{},'
_OTHER_BYTES = bytes(set(range(256)) - set(STRUCTURE))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int32)


def check_shape(raw: bytes | bytearray, context: int) -> None:
    """Refuses JSON that would take much time or memory to parse, at the cost of little of either."""
    if len(raw) <= MAX_SEQUENCES and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return
    depth = quotes = values = compounds = run = 0
    escape = b""
    for start in range(0, len(raw), SLICE_BYTES):
        part = (escape + raw[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" * part.endswith(b"\\")
        marks = np.frombuffer(part.replace(b'\\"', b"").translate(None, _OTHER_BYTES), np.uint8)
        is_quote = marks == ord('"')
        marks = marks[(quotes + is_quote.cumsum()) % 2 == 0]  # what is outside strings, and a quote for each string
        quotes += int(is_quote.sum())
        if not len(marks):
            continue
        depths = depth + _DEPTH_CHANGES[marks].cumsum()
        others = np.flatnonzero(marks != ord(","))
        runs = np.diff(others, prepend=-1 - run, append=len(marks)) - 1  # of commas, which only numbers lie between
        depth, run, values = int(depths[-1]), int(runs[-1]), values + len(marks) - len(others)
        compounds += int((_DEPTH_CHANGES[marks[others]] >= 0).sum())
        if depths.max() > MAX_DEPTH:
            raise RequestError(f"the body's JSON is nested more than {MAX_DEPTH} levels deep")
        if runs.max() >= max(context, MAX_SEQUENCES):
            raise RequestError(f"the prompt is too long: a list of numbers is longer than the context of {context}")
        if values > MAX_VALUES or compounds > MAX_COMPOUNDS:
            raise RequestError(
                f"the body has over {MAX_VALUES} values, or over {MAX_COMPOUNDS} lists, objects and strings", 413
            )
