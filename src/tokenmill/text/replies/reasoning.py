"""How each family of models marks its reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    answer_tags: tuple[str, ...] = ()  # around the answer that follows

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *self.answer_tags)


THINK = ReasoningFormat("<think>", "</think>")
GRANITE = replace(THINK, answer_tags=("<response>", "</response>"))
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")

# The parser names of vLLM and TensorRT-LLM.
REASONING_NAMES = {
    "deepseek-r1": THINK,
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "granite": GRANITE,
    "mistral": MISTRAL,
    "qwen3": THINK,
}


def find_reasoning(templates: Sequence[str]) -> ReasoningFormat | None:
    """One tag is enough: some templates only open a block, others only cut old ones off."""
    text = "".join(templates)
    if all(marker in text for marker in GRANITE.markers):
        return GRANITE
    return next((each for each in (THINK, MISTRAL) if each.start in text or each.end in text), None)
