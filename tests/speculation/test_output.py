"""D1 to D3 and K3: whatever is drafted, the answers are those of plain decoding."""

from collections import Counter
from itertools import product

import pytest
import torch

from tests.support.drafts import Script, pinned, start_drafting, write_head
from tests.support.engines import (
    assert_greedy_by_reference,
    drain,
    generate,
    load_reference,
    random_prompts,
    reference_logits,
    start_engine,
    submit,
)
from tests.support.latent import write_tiny_deepseek
from tests.support.marks import slow
from tests.support.tiny_models import write_tiny_model
from tokenmill.runner import runner

WINDOWS = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 6}
CONTROLS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "seed": 2, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.4},
    {"temperature": 1.0, "seed": 3, "logit_bias": {7: 9, 8: 9, 9: 9}, "frequency_penalty": 0.7},
    {"logit_bias": {5: 50}, "stop_token_ids": [5], "min_tokens": 10},
    {"logprobs": 3, "prompt_logprobs": 0},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def taught(prompts, answers, **how):
    script = Script()
    for prompt, answer in zip(prompts, answers, strict=True):
        script.teach(prompt, answer.tokens, **how)
    return script


def tokens_of(answers):
    return [each.tokens for each in answers]


def acceptance(engine):
    stats = engine.stats()
    assert (stats.running, stats.free_pages) == (0, stats.total_pages)
    return stats.accepted_tokens / stats.draft_tokens


@pytest.mark.parametrize("wrong, low, high", [(0, 0.85, 1), (0.3, 0.25, 0.7), (1, 0, 0)])
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_every_control_applies_at_every_place(folder, device, wrong, low, high, eager):
    def run(engine):
        pairs = zip(prompts, CONTROLS, strict=True)
        return drain(engine, [submit(engine, prompt, 25, **each) for prompt, each in pairs])

    prompts = random_prompts([3, 9, 1, 40, 17, 150, 6])
    with start_engine(folder, device) as engine:
        want = run(engine)
    script = taught(prompts, want, wrong=wrong)
    with start_drafting(folder, device, script=script, enforce_eager=eager) as engine:
        got = run(engine)
        assert low <= acceptance(engine) <= high

    assert tokens_of(got) == tokens_of(want) and len(got[5].tokens) == 11
    for ours, plain in zip(got, want, strict=True):
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
        assert ours.prompt_logprobs == pytest.approx(plain.prompt_logprobs, abs=1e-3)


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_steps_of_one_graph_sample_alike(folder, device, depth):
    """Five sequences are padded to eight, and end one by one."""

    def run(engine):
        jobs = enumerate(zip(prompts, [*CONTROLS[:3], *CONTROLS[:2]], strict=True))
        ids = [submit(engine, p, 20 + 9 * n, logprobs=None, **each) for n, (p, each) in jobs]
        return drain(engine, ids)

    prompts = random_prompts([3, 9, 1, 40, 17])
    with start_engine(folder, device) as engine:
        want = run(engine)
    script, split_steps = taught(prompts, want, wrong=0.2), []
    with start_drafting(folder, device, pinned(depth), script=script) as engine:
        forward = engine._runner.forward
        engine._runner.forward = lambda plan: split_steps.append(plan) or forward(plan)
        assert tokens_of(run(engine)) == tokens_of(want)
        assert acceptance(engine) > 0.3
    assert [len(plan.chunks) for plan in split_steps] == [5]


def test_runs_stay_whole_across_slices_of_logits(folder, monkeypatch):
    prompts, options = random_prompts([4] * 5), {"presence_penalty": 1.0}
    with start_engine(folder) as engine:
        want = generate(engine, prompts, 12, **options)
    monkeypatch.setattr(runner, "LOGIT_ROWS", 9)
    with start_drafting(folder, script=taught(prompts, want, wrong=0.2)) as engine:
        assert tokens_of(generate(engine, prompts, 12, **options)) == tokens_of(want)


@pytest.mark.parametrize("method", [slow("ngram"), "eagle3"])
def test_sampling_keeps_its_distribution(tmp_path, device, method):
    """Pearson's test on answers of four tokens, against transformers' exact probabilities."""
    folder = write_tiny_model(tmp_path / "model", vocab_size=3, num_hidden_layers=2)
    head = {"model": write_head(tmp_path / "head", 3, 3)} if method == "eagle3" else {}
    prompt, count, temperature = [0, 1, 2, 2, 0, 1, 0], 2000, 2.0
    with start_drafting(folder, device, pinned(2, **head)) as engine:
        options = {"temperature": temperature, "logprobs": None}
        ids = [submit(engine, prompt, 4, seed=seed, **options) for seed in range(count)]
        seen = Counter(tuple(answer.tokens) for answer in drain(engine, ids))
        assert acceptance(engine) * engine.stats().draft_tokens > 500

    reference, expected = load_reference(folder), {}
    for answer in product(range(3), repeat=4):
        logits = reference_logits(reference, [*prompt, *answer[:-1]])[-4:] / temperature
        expected[answer] = count * float(logits.softmax(dim=1)[range(4), answer].prod())
    cells = [(seen[answer], mean) for answer, mean in expected.items() if mean >= 5]
    cells.append((count - sum(n for n, _ in cells), count - sum(mean for _, mean in cells)))
    statistic = sum((n - mean) ** 2 / mean for n, mean in cells)
    p_value = torch.special.gammaincc(*torch.tensor([len(cells) - 1, statistic]) / 2)
    assert len(cells) > 40 and p_value > 0.01


@pytest.mark.parametrize("end", range(1, 7))
def test_an_answer_ends_inside_a_run(folder, end):
    (prompt,) = random_prompts([5], seed=2)
    with start_engine(folder) as engine:
        (whole,) = generate(engine, [prompt], 12)
    last = whole.tokens[end]
    assert whole.tokens.index(last) == end
    with start_drafting(folder, script=taught([prompt], [whole])) as engine:
        stopped = [
            generate(engine, [prompt], 12, eos_ids=[last])[0],
            generate(engine, [prompt], 12, stop_token_ids=[last])[0],
            generate(engine, [prompt], end + 1)[0],
        ]
        assert acceptance(engine) > 0 or end == 1
    assert tokens_of(stopped) == [whole.tokens[: end + 1]] * 3
    assert [each.finish_reason for each in stopped] == ["stop", "stop", "length"]


def test_a_drafted_end_that_is_rejected_ends_nothing(folder):
    (prompt,), script = random_prompts([5]), Script()
    with start_engine(folder) as engine:
        (want,) = generate(engine, [prompt], 12)
    eos = min(set(range(256)) - set(want.tokens))
    script.teach(prompt, [eos] * 12)
    with start_drafting(folder, script=script) as engine:
        (got,) = generate(engine, [prompt], 12, eos_ids=[eos])
    assert (got.tokens, got.finish_reason) == (want.tokens, "length")


@pytest.mark.parametrize("method", ["ngram", "eagle3"])
@pytest.mark.parametrize("room", [1, 2, 3])
def test_a_prompt_may_end_just_short_of_the_context(folder, tmp_path, device, method, room):
    head = {"model": write_head(tmp_path)} if method == "eagle3" else {}
    (prompt,) = random_prompts([64 - room])
    tight = {"max_model_len": 64, "max_num_seqs": 1}
    with start_drafting(folder, device, pinned(5, **head), **tight) as engine:
        (answer,) = generate(engine, [prompt], room)
    assert len(answer.tokens) == room
    assert_greedy_by_reference(load_reference(folder), prompt, answer)


@pytest.mark.parametrize("overlap", [True, False])
def test_preemption_among_drafts_doubles_and_loses_nothing(folder, device, overlap):
    def run(engine):
        jobs = enumerate(zip(prompts, CONTROLS, strict=True))
        return drain(engine, [submit(engine, p, 40, priority=n % 2, **c) for n, (p, c) in jobs])

    prompts = random_prompts([20, 9, 14, 30, 3, 17, 8])
    with start_engine(folder, device) as engine:
        want = run(engine)
    tight = {"kv_cache_max_tokens": 104, "max_model_len": 80, "max_num_batched_tokens": 19}
    script = taught(prompts, want, wrong=0.2)
    with start_drafting(folder, device, script=script, async_scheduling=overlap, **tight) as engine:
        assert tokens_of(run(engine)) == tokens_of(want)
        assert acceptance(engine) > 0.3 and engine.stats().preemptions > 2


def write_family(folder, family):
    if family == "deepseek_v3":
        return write_tiny_deepseek(folder)
    return write_tiny_model(folder, family, **(WINDOWS if family == "qwen3" else {}))


@pytest.mark.parametrize("family", ["qwen3", "llama4_text", "deepseek_v3", "granitemoe"])
def test_each_kind_of_cache_takes_back_wrong_drafts(tmp_path, device, family):
    folder, prompts = write_family(tmp_path, family), random_prompts([3, 21, 7])
    with start_engine(folder, device) as engine:
        script = taught(prompts, generate(engine, prompts, 30), wrong=0.2)
    with start_drafting(folder, device, script=script, block_size=4) as engine:
        answers = generate(engine, prompts, 30)
        longer = prompts[1] + answers[1].tokens
        (resumed,) = generate(engine, [longer], 3)
        assert acceptance(engine) > 0.3
    reference = load_reference(folder)
    for prompt, answer in zip([*prompts, longer], [*answers, resumed], strict=True):
        assert_greedy_by_reference(reference, prompt, answer)
    assert resumed.num_cached == 48


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_kernels_verify_runs(tmp_path, kernel_device, family):
    folder, prompts = write_family(tmp_path, family), random_prompts([3, 9])
    reference, script = load_reference(folder), Script()
    for prompt in prompts:
        whole = reference.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)
        script.teach(prompt, whole[0, len(prompt) :].tolist())
    small = {"max_num_batched_tokens": 7, "block_size": 4, "async_scheduling": False}
    with start_drafting(folder, kernel_device, pinned(2), script=script, **small) as engine:
        answers = generate(engine, prompts, 5)
        assert acceptance(engine) > 0.5
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)


def test_depth_that_adapts_changes_no_token(folder, device):
    prompts = random_prompts([3, 21, 7])
    with start_engine(folder, device) as engine:
        want = generate(engine, prompts, 120, logprobs=None)
    script, depths = taught(prompts, want, wrong=0.05), set()
    with start_drafting(folder, device, {"method": "ngram"}, script=script) as engine:
        launch = engine._runner.launch
        engine._runner.launch = lambda plan: depths.add(plan.depth) or launch(plan)
        assert tokens_of(generate(engine, prompts, 120, logprobs=None)) == tokens_of(want)
    assert {0, 1} <= depths


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_without_a_number_end_only_their_sequence_and_only_there(folder, kernel_device):
    prompts = random_prompts([5, 6])
    with start_engine(folder, kernel_device) as engine:
        want = generate(engine, prompts, 4, logprobs=None)
    poison, script = want[0].tokens[2], taught(prompts, want)
    assert poison not in [*prompts[0], *prompts[1], *want[1].tokens]
    script.teach(prompts[1], [*want[1].tokens[:3], poison])  # which is rejected
    settings = {"script": script, "async_scheduling": False}
    with start_drafting(folder, kernel_device, **settings) as engine, torch.inference_mode():
        engine._runner.model.embed_tokens.weight[poison] = torch.nan
        broken, sound = generate(engine, prompts, 4, logprobs=None)
    assert (broken.tokens, broken.finish_reason) == ([*want[0].tokens[:3], -1], "error")
    assert sound.tokens == want[1].tokens
