"""How each family of models marks its reasoning."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

_TOKEN = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+]")  # how the tokens between turns look
_TURN_OPENING = re.compile(rf"({_TOKEN.pattern})(?:\w+\n)?\Z")  # with a role, or without
_LONGEST_OPENING = 100


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    answer_tags: tuple[str, ...] = ()  # around the answer that follows

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *self.answer_tags)

    def begun_in(self, prompt: str, turn_tokens: Collection[str]) -> str | None:
        """The thoughts so far, if the prompt ends inside a block.

        A block stands first in the last turn. A tag anywhere else is only being talked about.
        """
        before, start, thoughts = prompt.rpartition(self.start)
        if not start or self.end in thoughts:
            return None
        if not thoughts.strip():
            return ""
        before = before[-_LONGEST_OPENING:]
        opening = _TURN_OPENING.search(before) or _TURN_OPENING.search(before.rstrip())
        is_first = opening and (opening[1] in turn_tokens or opening[1] == self.end)
        is_last_turn = not any(each in turn_tokens for each in _TOKEN.findall(thoughts))
        return thoughts if is_first and is_last_turn else None


THINK = ReasoningFormat("<think>", "</think>")
GRANITE = replace(THINK, answer_tags=("<response>", "</response>"))
GRANITE_PHRASES = ReasoningFormat("Here is my thought process:", "Here is my response:")  # 3.2
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")

# The parser names of vLLM and TensorRT-LLM. Where there are two formats, the template decides.
REASONING_NAMES = {
    "deepseek-r1": (THINK,),
    "deepseek_r1": (THINK,),
    "deepseek_v3": (THINK,),
    "granite": (GRANITE_PHRASES, GRANITE),
    "mistral": (MISTRAL,),
    "qwen3": (THINK,),
}


def find_reasoning(
    template: str, among: Sequence[ReasoningFormat] = (GRANITE, THINK, MISTRAL)
) -> ReasoningFormat | None:
    """One tag is enough: some templates only open a block, others only cut old ones off."""
    for each in among:
        has_block = each.start in template or each.end in template
        if has_block and all(tag in template for tag in each.answer_tags):
            return each
    return None
