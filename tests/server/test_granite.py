"""A real mixture of experts that calls tools of its own accord, through the official client."""

import json

import pytest

from tests.support.servers import serving
from tests.support.tiny_models import GRANITE

pytestmark = pytest.mark.slow

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city."}},
            "required": ["city"],
        },
    },
}
OPTIONS = {"model": GRANITE, "tools": [WEATHER], "temperature": 0, "max_tokens": 80}


@pytest.fixture(scope="module")
def chats():
    flags = "--dtype", "float32", "--device", "cpu", "--max-model-len", 1024
    with serving(GRANITE, *flags, rigged=False) as server:
        yield server.client.chat.completions


def whole(chats, messages):
    return chats.create(messages=messages, tool_choice="auto", **OPTIONS).choices[0]


def streamed(chats, messages):
    with chats.stream(messages=messages, tool_choice="auto", **OPTIONS) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_call_round_trips(chats, ask):
    question = {"role": "user", "content": "What is the weather like in Oslo right now?"}

    calling = ask(chats, [question])

    assert (calling.finish_reason, calling.message.content or None) == ("tool_calls", None)
    (call,) = calling.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    weather = json.dumps({"temperature_celsius": 17, "conditions": "foggy"})
    result = {"role": "tool", "tool_call_id": call.id, "content": weather}
    final = ask(chats, [question, calling.message, result])

    assert (final.finish_reason, final.message.tool_calls) == ("stop", None)
    assert "17" in final.message.content
    assert "fog" in final.message.content.lower()
