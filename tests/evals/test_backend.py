import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

from tests.support.tiny_tokenizers import BOS, EOS
from tokenmill import SamplingParams
from tokenmill.engine.core import Engine
from tokenmill.errors import RequestError
from tokenmill.evals import likelihood
from tokenmill.evals.backend import Backend
from tokenmill.evals.generation import sampling_of
from tokenmill.evals.likelihood import Pair, score

CONTEXT_SIZE = 24


@pytest.fixture(scope="module")
def backend(model):
    arguments = f"pretrained={model},max_model_len={CONTEXT_SIZE},kv_cache_memory_bytes=4194304"
    made = get_model("tokenmill").create_from_arg_string(
        arguments, {"batch_size": 1, "device": "cpu"}
    )
    assert isinstance(made, Backend)
    with made.llm:
        yield made


def requests(*arguments):
    return [Instance("", {}, each, index) for index, each in enumerate(arguments)]


def total(backend, context, continuation):
    """By a plain request for the whole sequence. `test_against_hf` has an outside reference."""
    (result,) = backend.llm.generate([*context, *continuation], SamplingParams(prompt_logprobs=0))
    rows = result.prompt_logprobs[-len(continuation) :]
    return sum(row[token].logprob for row, token in zip(rows, continuation, strict=True))


def greedy(backend, context, count, **params):
    params = SamplingParams(temperature=0, max_tokens=count, **params)
    return backend.llm.generate(list(context), params)[0].outputs[0]


def test_likely_unlikely_and_long_continuations_score_as_they_do_alone(backend, monkeypatch):
    monkeypatch.setattr(likelihood, "_OPEN_TOKENS", 9)
    context = (BOS, 270, 281, 265)
    answer = greedy(backend, context, 3, logprobs=20)
    best, likeliest = tuple(answer.token_ids), answer.logprobs[0]
    fourth = next(token for token in likeliest if likeliest[token].rank == 4)
    unlikely = next(token for token in range(9, 99) if token not in likeliest)
    endings = [(unlikely,), best, best[:1], (*best[:2], 9), (fourth,), best]

    scores = score(backend.llm, [Pair(context, ending) for ending in [*endings, ()]])

    expected = [total(backend, context, ending) for ending in endings]
    assert [each.logprob for each in scores] == pytest.approx([*expected, 0], abs=1e-3)
    assert [each.is_greedy for each in scores] == [False, True, True, False, False, True, True]


def test_requests_share_steps(backend, monkeypatch):
    steps = []
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: steps.append(1) or step(engine))
    backend.loglikelihood(requests(*((f"cat {number}", " sat on") for number in range(60))))
    assert len(steps) < 30


def test_long_context_loses_its_beginning_and_an_empty_one_is_bos(backend, caplog):
    long = "the cat sat on the mat " * 5 + "hello"
    ending = backend.tok_encode("hello world", add_special_tokens=False)

    scores = backend.loglikelihood(requests((long, " hello world"), ("", "hello world")))

    kept = backend.tok_encode(long)[-(CONTEXT_SIZE - 1 - len(ending)) :]
    expected = [total(backend, kept, ending), total(backend, [BOS], ending)]
    assert [each.logprob for each in scores] == pytest.approx(expected, abs=1e-3)
    assert "1 of 2 prompts lost their beginning" in caplog.text
    with pytest.raises(RequestError, match="an answer of 31 tokens cannot be scored"):
        backend.loglikelihood(requests(("cat", " " + long)))


def test_rolling_scores_each_token_once_in_full_windows(backend):
    long, short = "the cat sat on the mat " * 5 + "hello", "hello world"
    tokens, window = backend.tok_encode(long), CONTEXT_SIZE - 2
    first = total(backend, [BOS], tokens[:window])
    rest = total(backend, tokens[-window - 1 : window], tokens[window:])

    scores = backend.loglikelihood_rolling(requests((long,), (short,)))

    expected = [first + rest, total(backend, [BOS], backend.tok_encode(short))]
    assert scores == pytest.approx(expected, abs=1e-3)


def test_each_request_generates_to_its_own_stop_or_limit(backend, caplog):
    tokens = greedy(backend, backend.tok_encode("the cat"), CONTEXT_SIZE - 3).token_ids
    text = backend.tokenizer.decode(tokens[:8], skip_special_tokens=True)
    stop = text[len(text) // 2 :][:2]

    answers = backend.generate_until(
        requests(
            ("the cat", {"until": [], "max_gen_toks": 8}),
            ("the cat", {"until": stop, "max_new_tokens": 8, "num_beams": 1}),
            ("the cat", {"until": [""], "max_gen_toks": 32768}),
        )
    )

    whole = backend.tokenizer.decode(tokens, skip_special_tokens=True)
    assert answers == [text, text.split(stop)[0], whole]
    assert "2 of 3 answers ended at the token limit" in caplog.text


def test_task_keywords_become_sampling_parameters():
    sampled = sampling_of(
        {"until": ["</s>", "Q:"], "temperature": 0.7, "top_p": 0.9}, {"</s>": EOS}
    )
    assert (sampled.temperature, sampled.top_p, sampled.stop_token_ids) == (0.7, 0.9, (EOS,))
    assert sampling_of({"do_sample": False, "temperature": 0.7}, {}).temperature == 0
    with pytest.raises(RequestError, match="num_beams=4"):
        sampling_of({"num_beams": 4}, {})


def test_a_chat_has_one_bos_and_can_end_in_a_begun_answer(backend):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "the"}]
    text = backend.apply_chat_template(chat, add_generation_prompt=False)
    assert text == "<s>user: hello\nassistant: the"
    assert backend.tok_encode(text).count(BOS) == 1
