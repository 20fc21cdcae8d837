import dataclasses
import inspect
import math

import numpy as np
import pytest

from tokenmill.config.sampling import MAX_LOGIT_BIAS, MAX_STOP_TOKEN_IDS, SamplingParams
from tokenmill.errors import RequestError


@pytest.mark.parametrize(
    "name, value",
    [
        ("n", 0),
        ("n", True),
        ("n", 10**6),
        ("max_tokens", 0),
        ("max_tokens", 2.5),
        ("max_tokens", "8"),
        ("max_tokens", math.inf),
        ("max_tokens", 10**400),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", False),
        ("top_k", -2),
        ("top_p", 0),
        ("top_p", 1.01),
        ("min_p", -1),
        ("repetition_penalty", 0),
        ("presence_penalty", 2.5),
        ("seed", 2**63),
        ("stop", ""),
        ("stop", ["end", 5]),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", "12"),
        ("stop_token_ids", range(MAX_STOP_TOKEN_IDS + 1)),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {"the": 1}),
        ("logit_bias", [1, 2]),
        ("logit_bias", dict.fromkeys(range(MAX_LOGIT_BIAS + 1), 1)),
        ("logprobs", 21),
        ("logprobs", True),
        ("ignore_eos", "no"),
        ("truncate_prompt_tokens", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_is_refused_by_name_in_a_short_message(name, value):
    with pytest.raises(RequestError, match=f"^{name} must be .*, not ") as caught:
        SamplingParams(**{name: value})
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"min_tokens": 17}, r"min_tokens \(17\) is more than max_tokens \(16\)"),
        ({"stop": "x", "detokenize": False}, "stop strings need text"),
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"max_new_tokens": 5}, "did you mean 'max_tokens'"),
        ({"end_id": -1}, "not supported; see stop_token_ids or ignore_eos"),
    ],
)
def test_contradictions_and_unknown_keywords_are_explained(keywords, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**keywords)


@pytest.mark.parametrize(
    "name, given, stored",
    [
        ("stop", "end", ("end",)),
        ("stop", None, ()),
        ("stop_token_ids", np.array([3, 4]), (3, 4)),
        ("top_k", -1, 0),
        ("seed", -1, None),
        ("max_tokens", np.int64(5), 5),
        ("max_tokens", 5.0, 5),
        ("max_tokens", None, None),
        ("temperature", np.float32(0.5), 0.5),
        ("presence_penalty", None, 0.0),
        ("logit_bias", {"7": -math.inf, 8: 2}, {7: -100.0, 8: 2.0}),
    ],
)
def test_values_are_stored_in_one_plain_form(name, given, stored):
    value = getattr(SamplingParams(**{name: given}), name)
    assert value == stored
    assert type(value) is type(stored)


def test_params_do_not_change_after_they_were_checked():
    stop, bias = ["a"], {1: 1.0}
    params = SamplingParams(stop=stop, logit_bias=bias)
    stop.append("")
    bias[-1] = math.nan
    assert {params} == {SamplingParams(stop="a", logit_bias={1: 1})}
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.n = 0
    with pytest.raises(RequestError):
        dataclasses.replace(params, n=0)


def test_the_signature_lists_keywords_for_editors():
    parameter = inspect.signature(SamplingParams).parameters["max_tokens"]
    assert (parameter.kind, parameter.default) == (inspect.Parameter.KEYWORD_ONLY, 16)


def test_the_request_beats_defaults_which_beat_neutral_values():
    """T5, also where the request's value is zero."""
    params = SamplingParams(temperature=0, top_k=-1, max_tokens=None)
    assert params.inherit({"temperature": 0.6, "top_k": 1, "top_p": 0.9}) == SamplingParams(
        temperature=0, top_k=0, top_p=0.9, min_p=0, repetition_penalty=1, max_tokens=None
    )
