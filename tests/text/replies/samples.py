"""Replies in each format, and a way to read them in pieces."""

# ruff: noqa: RUF001
from dataclasses import dataclass, field

from tokenmill.text.replies import CallArguments, CallStart, Content, Reasoning, Tool, ToolUse

WEATHER = Tool(
    "weather",
    {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 40}, "days": {"enum": [1, 2]}},
        "required": ["city"],
    },
)
TIME = Tool("time", None)
AUTO = ToolUse([WEATHER, TIME], required=False, parallel=True)

CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL_BEGIN, CALL_END, SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
MARKERS = [
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<|python_start|>"),
    *("<|python_end|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", CALLS_BEGIN, CALLS_END),
    *(CALL_BEGIN, CALL_END, SEP, "<think>", "</think>", "[THINK]", "[/THINK]"),
]


@dataclass(frozen=True)
class Family:
    template: str  # no more than what tells it from the others
    first: str  # weather(city=CITY), up to where another call could follow
    second: str  # time()
    end: str = ""

    def one(self, city='"Oslo"'):
        return self.first.replace("CITY", city) + self.end

    def two(self, city='"Oslo"'):
        return self.first.replace("CITY", city) + self.second + self.end


_FIRST, _SECOND = '{"name": "weather", "KEY": {"city": CITY}}', '{"name": "time", "KEY": {}}'
FIRST, SECOND = (call.replace("KEY", "arguments") for call in (_FIRST, _SECOND))
LLAMA_FIRST, LLAMA_SECOND = (call.replace("KEY", "parameters") for call in (_FIRST, _SECOND))
LLAMA3 = "<|start_header_id|>ipython"
LLAMA4 = "<|header_start|>ipython"
FAMILIES = {
    "hermes": Family(
        '<tool_call>{"name": ...}',
        f"<tool_call>\n{FIRST}\n</tool_call>",
        f"\n<tool_call>\n{SECOND}\n</tool_call>",
    ),
    "granite": Family("<|tool_call|>", f"<|tool_call|>[{FIRST}", f", {SECOND}", "]"),
    "granite plain": Family("<|tool_call|>", f"<tool_call>[{FIRST}", f", {SECOND}", "]"),
    "llama3": Family(LLAMA3, f"<|python_tag|>{LLAMA_FIRST}", f"; {LLAMA_SECOND}"),
    "llama3 bare": Family(LLAMA3, LLAMA_FIRST, f"; {LLAMA_SECOND}"),
    "llama4 json": Family(
        LLAMA4 + '"parameters"', f"<|python_start|>{LLAMA_FIRST}", LLAMA_SECOND, "<|python_end|>"
    ),
    "pythonic": Family(
        LLAMA4, "<|python_start|>[weather(city=CITY)", ", time()", "]<|python_end|>"
    ),
    "pythonic bare": Family(LLAMA4, "[weather(city=CITY)", ", time()", "]"),
    "mistral array": Family("[TOOL_CALLS]", f"[TOOL_CALLS] [{FIRST}", f", {SECOND}", "]"),
    "mistral": Family(
        "[TOOL_CALLS][ARGS]",
        '[TOOL_CALLS]weather[ARGS]{"city": CITY}',
        "[TOOL_CALLS]time[ARGS]{}",
    ),
    "deepseek v3": Family(
        CALLS_BEGIN + "```json",
        f'{CALLS_BEGIN}{CALL_BEGIN}function{SEP}weather\n```json\n{{"city": CITY}}\n```{CALL_END}',
        f"\n{CALL_BEGIN}function{SEP}time\n```json\n{{}}\n```{CALL_END}",
        CALLS_END,
    ),
    "deepseek v3.1": Family(
        CALLS_BEGIN,
        f'{CALLS_BEGIN}{CALL_BEGIN}weather{SEP}{{"city": CITY}}{CALL_END}',
        f"{CALL_BEGIN}time{SEP}{{}}{CALL_END}",
        CALLS_END,
    ),
}
OSLO, NOW = ("weather", '{"city": "Oslo"}'), ("time", "{}")


@dataclass
class Reply:
    content: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""


def collect(events):
    reply, ids = Reply(), set()
    for event in events:
        match event:
            case Reasoning(text):
                reply.reasoning += text
            case Content(text):
                reply.content += text
            case CallStart(index, call_id, name):
                assert index == len(reply.calls) and call_id and call_id not in ids
                ids.add(call_id)
                reply.calls.append((name, ""))
            case CallArguments(index, text):
                assert index == len(reply.calls) - 1
                name, arguments = reply.calls[index]
                reply.calls[index] = (name, arguments + text)
    return reply


def read_pieces(plan, pieces, *, complete=True):
    parser = plan.new_parser()
    events = [event for piece in pieces for event in parser.push(piece)]
    return collect(events + parser.finish(complete=complete))


def read(plan, text, *, complete=True):
    """The reply, which must be the same wherever the text is cut."""
    whole = read_pieces(plan, [text], complete=complete)
    assert read_pieces(plan, text, complete=complete) == whole
    for cut in range(len(text)):
        assert read_pieces(plan, [text[:cut], text[cut:]], complete=complete) == whole
    return whole
