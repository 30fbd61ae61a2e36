"""Limits on the parts of a request. All are far above real use."""

MAX_HEADER_BYTES = 2**16
MAX_JSON_DEPTH = 64
# Brackets and commas, in strings too. Each value takes time to build, and the event loop stands still for it.
MAX_JSON_MARKS = 2**21
MAX_MESSAGES = 10_000
MAX_PARTS = 2048
MAX_TOOLS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_PROMPTS = 1024
MAX_TEMPLATE_KWARGS = 64
MAX_TEMPLATE_KWARGS_BYTES = 2**20
MAX_BAD_WORDS = 128
MAX_BAD_WORD_LENGTH = 1024
MAX_PROCESSORS = 16
MAX_DETOKENIZED = 2**20
