import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import CHAT, COMPLETIONS, error_of, serving, wait_until

TOOL = {"function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}
MALFORMED = [
    {"max_tokens": -1},
    {"n": 10**6},
    {"stop_token_ids": [10**6]},
    {"guided_json": {"type": "whale"}, "tool_choice": "auto"},
    {"guided_regex": "(", "tool_choice": "auto"},
    {"temperature": "warm"},
    {"prompt": "x" * 9000, "messages": [{"role": "user", "content": "x" * 9000}]},
]
ROUNDS, ROUND = 10, 500


def random_request(chance):
    text = "the cat sat on " * chance.randrange(12) + str(chance.random())
    body = {
        "max_tokens": chance.randint(1, 40),
        "n": chance.choice([1, 1, 1, 3]),
        "priority": chance.choice([0, 0, 0, -1, 1]),
        "cache_salt": chance.choice([None, "a", "b"]),
    }
    body |= chance.choice(
        [
            {},
            {"temperature": 0},
            {"top_p": 0.9, "top_k": 20, "presence_penalty": 1, "stop": ["a", "the"]},
            {"guided_regex": f"[a-z]{{{chance.randrange(1, 200)}}}"},
            {"response_format": {"type": "json_object"}},
            {"bad_words": ["cat"], "prompt_logprobs": 1},
        ]
    )
    if chance.random() < 0.5:
        extra = chance.choice([{}, {"echo": True, "logprobs": 2}, {"prompt": [text, "hello"]}])
        return COMPLETIONS, body | {"prompt": text} | extra
    extra = chance.choice([{}, {"logprobs": True}, {"tools": [TOOL], "tool_choice": "required"}])
    return CHAT, body | {"messages": [{"role": "user", "content": text}]} | extra


def send(server, seed):
    chance = random.Random(seed)
    path, body = random_request(chance)
    kind = chance.choices(["whole", "streamed", "cancelled", "malformed"], [4, 4, 1, 1])[0]
    if kind == "whole":
        assert all(choice["finish_reason"] for choice in server.answer(path, **body)["choices"])
    elif kind == "streamed":
        choices = [each for chunk in server.stream(path, **body) for each in chunk["choices"]]
        ended = [choice["index"] for choice in choices if choice["finish_reason"]]
        assert sorted(ended) == sorted({choice["index"] for choice in choices})
    elif kind == "malformed":
        error_of(server.post(path, **body | chance.choice(MALFORMED)))
    else:
        stream = chance.random() < 0.7
        body |= {"stream": stream, "max_tokens": 400, "ignore_eos": True}
        with server.send_raw(path, **body) as connection:
            for _ in range(chance.randrange(3) if stream else 0):
                assert not connection.recv(200).startswith(b"HTTP/1.1 5")
    return kind


@pytest.mark.slow
def test_five_thousand_mixed_requests_leave_nothing_behind(model_folder, small):
    flags = *small, "--kv-cache-max-tokens", 2048, "--max-model-len", 1024
    kinds, megabytes = Counter(), []
    with (
        serving(model_folder, *flags, rigged=False, OMP_NUM_THREADS="1") as server,
        ThreadPoolExecutor(32) as clients,
    ):
        processes = [psutil.Process(server.process.pid), server.engine]
        for start in range(0, ROUNDS * ROUND, ROUND):
            kinds.update(clients.map(lambda seed: send(server, seed), range(start, start + ROUND)))
            wait_until(server.is_idle)
            megabytes.append([round(each.memory_info().rss / 2**20) for each in processes])
        preemptions = server.metric("num_preemptions_total")
        print(f"{dict(kinds)}, {preemptions:.0f} preemptions; MiB of server, engine: {megabytes}")
        assert preemptions > 0 and server.metric("request_success_total", finished_reason="abort")
        assert "error" not in server.log and "warning" not in server.log
    # Caches and the allocator's pools fill first.
    for halfway, end in zip(megabytes[ROUNDS // 2 - 1], megabytes[-1], strict=True):
        assert end - halfway < 0.05 * halfway
