"""The limits on what one request may ask for. docs/reference/api.md lists them for users."""

MAX_BODY_BYTES = 32 << 20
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
MAX_STOP_REGEX_SIZE = 10_000  # characters in a body, with repeats written out. Each takes some 100 bytes.
MAX_STOP_REGEX_SECONDS = 0.02  # for one search
MAX_STOP_TOKENS = 1024
MAX_BIASES = 1 << 15
MAX_TOP_LOGPROBS = 128
MAX_LOGPROB_IDS = 1024
MAX_PROMPT_LOGPROBS = 1 << 20  # in a body, alternatives included. A prompt's must fit one message between workers.
MAX_MESSAGES = 16384
MIN_COUNTED_TOKENS = 1 << 18  # the routes that only tokenize take this many, or twice the context if that is more
MAX_TOOLS = 512
MAX_GRAMMARS = 64  # different ones, in a body
