"""What a chat template can take, found by trying it on small conversations."""

import functools
import re
from collections.abc import Callable
from typing import Any

from tokenmill.text.messages import Conversation
from tokenmill.text.tool_formats import to_json

_TEXT, _KEY, _VALUE, _ID = "probe_text", "probe_key", "probe_value", "probe0000"
_QUESTION = {"role": "user", "content": "Hello"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "Anything."}},
            "required": ["a"],
        },
    },
}


class Abilities:
    """Each is tried once, when a conversation first needs it."""

    def __init__(self, template: str) -> None:
        self._template = template

    @functools.cached_property
    def knows_developer(self) -> bool:
        return self._names("developer") and self._shows_first("developer")

    @functools.cached_property
    def shows_system(self) -> bool:
        return self._shows_first("system")

    @functools.cached_property
    def needs_parts(self) -> bool:
        """Templates of vision models may read nothing but lists of parts."""
        as_string, as_parts = (
            _TEXT in self._render([{"role": "user", "content": content}])
            for content in (_TEXT, [{"type": "text", "text": _TEXT}])
        )
        return as_parts and not as_string

    @functools.cached_property
    def reads_parts(self) -> bool:
        """Other templates fail on a list, or print it as Python does."""
        shown = self._render([{"role": "user", "content": [{"type": "text", "text": _TEXT}]}])
        return _TEXT in shown and "'text'" not in shown

    @functools.cached_property
    def needs_thinking_parts(self) -> bool:
        """Mistral's way to pass earlier reasoning."""
        parts = [{"type": "thinking", "thinking": _TEXT}, {"type": "text", "text": "Hi"}]
        shown = self._render([_QUESTION, {"role": "assistant", "content": parts}])
        return f"[THINK]{_TEXT}" in shown

    @functools.cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._render([_QUESTION], tools=[_TOOL])

    @functools.cached_property
    def needs_whole_tools(self) -> bool:
        """Whether it fails on a tool that has only a name."""
        tool = {"type": "function", "function": {"name": "probe_tool"}}
        return not self._render([_QUESTION], tools=[tool])

    @functools.cached_property
    def shape_arguments(self) -> Callable[[Any], Any] | None:
        """From decoded arguments to what the template wants. None if it does not show calls."""
        for shape in (_as_is, _as_text):
            shown = self._render([_QUESTION, _calling(shape({_KEY: _VALUE}), 1)], tools=[_TOOL])
            garbled = f'\\"{_KEY}' in shown or f"{{'{_KEY}'" in shown  # encoded twice, or by repr
            if _VALUE in shown and not garbled:
                return shape
        return None

    @functools.cached_property
    def shows_broken_arguments(self) -> bool:
        return _VALUE in self._render([_QUESTION, _calling(_VALUE, 1)], tools=[_TOOL])

    @functools.cached_property
    def shows_parallel_calls(self) -> bool:
        return self._render([_QUESTION, self._earlier_turn(2)], tools=[_TOOL]).count(_VALUE) == 2

    @functools.cached_property
    def shows_results(self) -> bool:
        if not (self.shows_tools or self._names("tool")):
            return False  # it may print any role it is given, but the model never saw this one
        result = {"role": "tool", "content": _TEXT, "tool_call_id": _ID}
        return _TEXT in self._render([_QUESTION, self._earlier_turn(1), result], tools=[_TOOL])

    def _earlier_turn(self, calls: int) -> dict[str, Any]:
        if self.shape_arguments is None:
            return {"role": "assistant", "content": "Hi"}
        return _calling(self.shape_arguments({_KEY: _VALUE}), calls)

    def _shows_first(self, role: str) -> bool:
        return _TEXT in self._render([{"role": role, "content": _TEXT}, _QUESTION])

    def _names(self, role: str) -> bool:
        return re.search(f"""['"]{role}['"]""", self._template) is not None

    def _render(self, conversation: Conversation, tools: list[Any] | None = None) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        try:
            rendered: Any = render_jinja_template(
                conversations=[conversation],
                tools=tools,
                chat_template=self._template,
                bos_token="<s>",
                eos_token="</s>",
            )
        except Exception:  # a template is a program, and can raise anything
            return ""
        texts, _ = rendered
        return str(texts[0])


abilities_of = functools.lru_cache(16)(Abilities)


def _calling(arguments: Any, count: int) -> dict[str, Any]:
    function = {"name": "probe_tool", "arguments": arguments}
    calls = [{"id": _ID, "type": "function", "function": function}] * count
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _as_is(arguments: Any) -> Any:
    return arguments


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else to_json(arguments)
