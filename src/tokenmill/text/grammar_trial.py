"""Large grammars are first compiled in a process of their own.

llguidance follows references by recursion, so a few thousand chained rules overflow the stack.
That is a crash and not an exception.
"""

import subprocess
import sys

from tokenmill.errors import RequestError

_HARMLESS_LENGTH = 4096  # too short to hold such a chain
_TIMEOUT_S = 5
# With half of a thread's usual stack, so that what passes here has room to spare.
_TRIAL = """
import sys, threading, llguidance
threading.stack_size(4 << 20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""


def check_survivable(grammar: str) -> None:
    """Ordinary faults pass, to be reported by the real compilation."""
    if len(grammar) <= _HARMLESS_LENGTH:
        return
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        trial = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise RequestError(
            f"the structured output takes over {_TIMEOUT_S} s to compile; simplify it"
        ) from None
    if trial.returncode:
        raise RequestError("the structured output's rules or references are nested too deeply")
