"""A real model, through the official client."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel
from transformers import AutoTokenizer

from tests.support.engines import load_reference, reference_logits
from tests.support.marks import slow
from tests.support.servers import serving
from tests.support.tiny_models import SMOLLM


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 20}
SCHEMAS = {
    "person": record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "verdict": record(mood={"enum": ["happy", "sad", "très triste"]}, sure={"type": "boolean"}),
    "list": {"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3},
    "address": record(home=record(city=SHORT, zip={"type": "string", "pattern": "^[0-9]{5}$"})),
    "price": record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 99.5}),
    "optional": record(pet={"anyOf": [SHORT, {"type": "null"}]}, kind={"const": "owner"}),
    "event": record(day={"type": "string", "format": "date"}, title=SHORT),
    "point": {
        "type": "array",
        "prefixItems": [{"type": "integer", "multipleOf": 5}, SHORT],
        "items": False,
        "minItems": 2,
    },
    "linked list": {
        "$ref": "#/$defs/node",
        "$defs": {
            "node": record(
                value={"type": "integer"},
                next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]},
            )
        },
    },
    "scores": {"type": "object", "additionalProperties": {"type": "integer"}},
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": record(city=SHORT),
    },
}


@pytest.fixture(scope="module")
def chats():
    with serving(SMOLLM, "--dtype", "float32", "--device", "cpu", rigged=False) as server:
        yield server.client.chat.completions


def ask(text):
    return {"model": SMOLLM, "messages": [{"role": "user", "content": text}]}


def test_a_chat_gives_transformers_greedy_answer(chats):
    question = ask("What is the capital of France?") | {"temperature": 0}
    reply = chats.create(**question, extra_body={"return_token_ids": True})
    (choice,) = reply.choices
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(question["messages"], add_generation_prompt=True)
    prompt = prompt["input_ids"]
    logits = reference_logits(load_reference(SMOLLM), prompt + choice.token_ids[:-1])
    expected = logits[len(prompt) - 1 :].argmax(-1)
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"

    *chunks, last = chats.create(**question, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content for each in chunks) == choice.message.content
    assert last.usage.prompt_tokens_details.cached_tokens == len(prompt) // 32 * 32 > 0


@pytest.mark.parametrize("tool_choice", ["required", slow(WEATHER, id="named")])
def test_a_forced_tool_call_round_trips(chats, tool_choice):
    """A8"""
    question = ask("What is the weather in Paris?") | {"temperature": 0, "tools": [WEATHER]}
    (choice,) = chats.create(
        **question, tool_choice=tool_choice, parallel_tool_calls=False, max_tokens=60
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "get_weather"
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and foggy."}
    question["messages"] += [choice.message, result]
    (choice,) = chats.create(**question, tool_choice="none", max_tokens=40).choices
    assert "17" in choice.message.content and not choice.message.tool_calls


@pytest.mark.slow
def test_fifty_sampled_replies_under_ten_schemas_validate(chats):
    """A9"""
    stopped = 0
    for seed, (name, schema) in enumerate(SCHEMAS.items()):
        reply = chats.create(
            **ask(f"Make up a short {name} as JSON."),
            response_format={
                "type": "json_schema",
                "json_schema": {"name": name, "schema": schema},
            },
            n=5,
            seed=seed,
            temperature=1,
            max_tokens=80,
        )
        finished = [each for each in reply.choices if each.finish_reason == "stop"]
        assert finished, name
        for choice in finished:
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(choice.message.content), schema, format_checker=checker)
        stopped += len(finished)
    print(f"{stopped} of 50 ended with stop")
    assert stopped >= 40


def test_the_client_parses_a_pydantic_model(chats):
    class Capital(BaseModel):
        city: Literal["Paris", "Rome"]

    question = ask("What is the capital of Italy?")
    (choice,) = chats.parse(**question, response_format=Capital, temperature=0).choices
    assert choice.message.parsed == Capital(city="Rome")


def test_errors_are_the_clients_own_types(chats):
    with pytest.raises(openai.BadRequestError) as raised:
        chats.create(**ask("Hi"), top_logprobs=21, logprobs=True)
    assert raised.value.param == "top_logprobs"
    with pytest.raises(openai.NotFoundError) as raised:
        chats.create(**ask("Hi") | {"model": "other"})
    assert raised.value.code == "model_not_found"
