"""What one request may ask for, and what all of them may hold at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.server.errors import ApiError

MAX_HEAD_BYTES = 2**16
MAX_JSON_DEPTH = 100
# The parser holds the interpreter from start to end. These keep that under a tenth of a second.
MAX_JSON_VALUES = 2**21
MAX_JSON_CONTAINERS = 2**17
MAX_N = 128
MAX_PROMPTS = 2048
MAX_SEQUENCES = 8192  # prompts times choices
MAX_PROMPT_LOGPROBS = 2**21  # each is some 70 bytes of the reply
MAX_TOOLS = 256
# Tokenizing takes up to 300 bytes of memory for each character.
MAX_TOKENIZED_CHARACTERS = 2**22
MAX_COUNTED_TOKENS = 2**20  # by /tokenize, for a prompt with images
BODIES_HELD = 16  # of the largest size, or as many bytes in smaller ones
FILES_HELD = 32  # the same for images' files, from their arrival until they are decoded
FETCHES = 64  # at once; each may hold a file of the largest size
FETCHES_PER_REQUEST = 4  # so that a few requests with slow URLs cannot take every thread


class Allowance:
    """Something that requests take and give back. Past its size they are told to come again."""

    def __init__(self, size: int, refusal: str) -> None:
        self.size = size
        self._refusal = refusal
        self._taken = 0

    def take(self, amount: int) -> None:
        if self._taken + amount > self.size:
            raise ApiError(
                429, self._refusal, code="rate_limit_exceeded", headers={"Retry-After": "1"}
            )
        self._taken += amount

    def give_back(self, amount: int) -> None:
        self._taken -= amount

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)
