import codecs
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.servers import CHAT, COMPLETIONS, HELLO, error_of
from tokenmill.server import json_body
from tokenmill.server.errors import ApiError

GOOD = {"prompt": "hello", "temperature": 0, "max_tokens": 40, "ignore_eos": True}


def beside_a_good_stream(server, meddle):
    with server.control("slow"), server.streaming(COMPLETIONS, **GOOD) as chunks:
        first = next(chunks)
        meddle()
        text = "".join(chunk["choices"][0]["text"] for chunk in [first, *chunks])
    assert text == server.complete(**GOOD)["choices"][0]["text"]


def test_bad_requests_leave_a_good_stream_unharmed(server):
    """F1"""

    def send_bad_ones():
        for _ in range(2):
            assert "max_tokens" in error_of(server.post(CHAT, messages=HELLO, max_tokens=0))
            assert "max_model_len" in error_of(server.post(COMPLETIONS, prompt="x" * 9000))
            assert "vocabulary" in error_of(server.post(COMPLETIONS, prompt=[5, 320]))

    beside_a_good_stream(server, send_bad_ones)


@pytest.mark.parametrize(
    "fields, status, cause",
    [
        ({"stop": "broken text"}, 500, "ZeroDivisionError"),
        ({"cache_salt": "broken grammar"}, 400, "nothing"),
        ({"guided_regex": "a", "allowed_token_ids": [5]}, 400, "no token"),
    ],
)
def test_a_fault_in_one_request_ends_it_alone(server, fields, status, cause):
    """F2"""

    def fail():
        body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 8000, "ignore_eos": True} | fields
        assert cause in error_of(server.post(COMPLETIONS, **body), status)
        *chunks, last = server.stream(COMPLETIONS, **body)
        assert cause in last["error"]["message"]
        assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)

    beside_a_good_stream(server, fail)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    "fields, limit",
    [
        ({"n": 129}, "128"),
        ({"best_of": 129}, "128"),
        ({"logprobs": 21}, "20"),
        ({"prompt": ["a"] * 2049}, "2048"),
        ({"prompt": ["a"] * 2048, "n": 5}, "8192"),
        ({"stop": list(map(str, range(65)))}, "64"),
        ({"stop": "x" * 1025}, "1024"),
        ({"other": nested(100)}, "100 deep"),
        ({"guided_json": {"const": nested(64)}}, "64 deep"),
        ({"other": [[]] * 2**17}, "arrays and objects"),
        ({"prompt": [1] * (2**21 + 1)}, "values"),
        ({"prompt": "x" * (2**22 + 1), "truncate_prompt_tokens": 5}, "characters"),
        ({"prompt": "ab" * 500, "n": 128, "prompt_logprobs": 20}, "log-probabilities"),
        ({"structured_outputs": {"json": {}, "disable_any_whitespace": True}}, "is fixed"),
        ({"prompt": []}, "1 to"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, "a"]}, "a list of token ids"),
        ({"prompt": [-1]}, "from 0 up"),
        ({"temperature": "warm"}, "temperature"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"min_tokens": 17}, "min_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_a_limit_is_refused_by_name(server, fields, limit):
    assert limit in error_of(server.post(COMPLETIONS, **{"prompt": "a"} | fields))


def test_a_body_that_is_too_large_is_refused_unread(server):
    with server.send_head(COMPLETIONS, 32 * 2**20 + 1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    unannounced = (b" " * 2**20 for _ in range(33))
    assert "33554432" in error_of(server.http.post(COMPLETIONS, content=unannounced), 413)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "max_tokens": ' + b"9" * 5000 + b"}",
        b"[" * 10**6,
    ],
    ids=lambda body: repr(body[:40]),
)
def test_a_broken_body_is_a_bad_request(server, body):
    error_of(server.http.post(COMPLETIONS, content=body))


def test_endless_headers_are_refused(server):
    with socket.create_connection(server.address) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * 2**16)
        assert connection.recv(100).startswith(b"HTTP/1.1 431")


def test_a_body_saved_on_windows_is_read(server):
    body = codecs.BOM_UTF8 + json.dumps(GOOD, indent=2).replace("\n", "\r\n").encode()
    reply = server.http.post(COMPLETIONS, content=body).json()
    assert reply["choices"] == server.complete(**GOOD)["choices"]


def test_wrong_routes_get_openais_error_body(server):
    error_of(server.http.get("/v1/embeddings"), 404)
    assert "base URL ends in /v1" in error_of(server.post("/chat/completions"), 404)
    error_of(server.http.get(COMPLETIONS), 405)


def depth_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


TRICKY = st.text('"\\[]{},a', max_size=6)
VALUES = st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(VALUES, st.integers(1, 9))
@pytest.mark.slow
def test_depth_is_measured_exactly_wherever_the_slices_fall(value, slice_bytes):
    body = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_SLICE_BYTES", slice_bytes)
        patch.setattr(json_body, "MAX_JSON_DEPTH", depth_of([value]))
        json_body.check_shape(body)
        patch.setattr(json_body, "MAX_JSON_DEPTH", depth_of(value))
        with pytest.raises(ApiError, match="deep"):
            json_body.check_shape(body)
