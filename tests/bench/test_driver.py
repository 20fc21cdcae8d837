import pytest

from tests.support.tiny_models import write_tiny_model
from tokenmill import LLM, EngineError, RequestError
from tokenmill.bench.driver import bench_sampling, run_requests
from tokenmill.bench.workload import Request, random_requests

SETTINGS = {"device": "cpu", "skip_tokenizer_init": True, "block_size": 4, "max_model_len": 64}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    many = list(range(0, 256, 8))  # so that outputs which heeded them would be short
    return write_tiny_model(tmp_path_factory.mktemp("model"), eos_token_id=many)


@pytest.fixture(scope="module")
def frontend(model):
    with LLM(str(model), **SETTINGS) as llm:
        yield llm._frontend


def run(frontend, requests, concurrency=None, warmup=0, streaming=False):
    return run_requests(
        frontend,
        requests,
        bench_sampling(),
        concurrency=concurrency,
        warmup=warmup,
        streaming=streaming,
    )


def most_open(measurements):
    return max(
        sum(other.submitted <= one.submitted < other.finished for other in measurements)
        for one in measurements
    )


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("concurrency, expected", [(1, 1), (3, 3), (None, 10), (99, 10)])
def test_concurrency_is_held_and_lengths_are_exact(frontend, concurrency, expected, streaming):
    lengths = [(3 + index, 1 + index * 7 % 11) for index in range(10)]

    result = run(frontend, random_requests(lengths, 256, 0), concurrency, streaming=streaming)

    assert sorted((m.input_len, m.output_len) for m in result.measurements) == lengths
    assert most_open(result.measurements) == result.concurrency == expected
    assert all(m.submitted < m.first_token <= m.finished for m in result.measurements)


def test_neither_the_warm_up_nor_an_earlier_run_is_found_in_the_cache(frontend):
    """B1"""
    requests = random_requests(4 * [(18, 2)], 256, seed=0)
    for warmup in (4, 0):
        result = run(frontend, requests, concurrency=1, warmup=warmup)

        assert [m.cached_len for m in result.measurements] == [0, 0, 0, 0]


def test_a_prefix_that_the_workload_itself_repeats_is_counted(frontend):
    result = run(frontend, 3 * random_requests([(18, 2)], 256, seed=0), concurrency=1, warmup=2)

    assert [m.cached_len for m in result.measurements] == [0, 16, 16]


def test_preemptions_are_those_of_the_timed_run(model):
    crowd = random_requests(4 * [(8, 40)], 256, seed=0)
    with LLM(str(model), **SETTINGS, kv_cache_max_tokens=80) as llm:
        assert run(llm._frontend, crowd).preemptions > 0
        assert run(llm._frontend, crowd, concurrency=1).preemptions == 0


@pytest.mark.parametrize(
    "prompt, output_len, cause",
    [([1] * 60, 5, "60 input and 5 output tokens.*64"), ([999], 1, "999")],
)
def test_a_request_that_cannot_run_as_written_is_named(frontend, prompt, output_len, cause):
    with pytest.raises(RequestError, match=f"line 40: .*{cause}"):
        run(frontend, [Request(prompt, output_len, "line 40")])


def test_a_failure_inside_the_loop_reaches_the_caller(frontend, monkeypatch):
    real_submit = frontend.submit

    def refuse(*args, **options):
        raise EngineError("the engine has failed")

    def submit_once(*args, **options):
        monkeypatch.setattr(frontend, "submit", refuse)
        return real_submit(*args, **options)

    monkeypatch.setattr(frontend, "submit", submit_once)
    with pytest.raises(EngineError, match="has failed"):
        run(frontend, random_requests(3 * [(4, 2)], 256, seed=0), concurrency=1)


def test_sampling_is_greedy_unless_asked_and_inherits_nothing():
    checkpoint = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    greedy = bench_sampling().inherit(checkpoint)

    assert (greedy.temperature, greedy.top_p, greedy.repetition_penalty) == (0, 1, 1)
    assert bench_sampling(top_k=5).temperature == 1
    assert bench_sampling(temperature=0.5, top_p=0.8).temperature == 0.5
