"""D5: each published layout of an EAGLE-3 head drafts what a plain implementation does."""

import pytest
import torch

from tests.support.drafts import (
    HEAD_SIZE,
    INNER,
    PlainHead,
    head_tensors,
    layer_config,
    pinned,
    save_head,
    start_drafting,
    write_head,
)
from tests.support.engines import (
    assert_greedy_by_reference,
    drain,
    generate,
    load_reference,
    random_prompts,
    submit,
)
from tests.support.latent import write_tiny_deepseek
from tests.support.numerics import relative_error
from tests.support.tiny_models import write_tiny_model

VOCAB, DRAFT_VOCAB, LAYERS = 6, 4, 8  # so few tokens that a random head is often right
TAPS = "eagle_aux_hidden_state_layer_ids"
USUAL_TAPS = [2, 4, 5]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    rope = {"rope_type": "default", "rope_theta": 50.0}
    write_tiny_model(folder, vocab_size=VOCAB, num_hidden_layers=LAYERS, rope_parameters=rope)
    return folder, load_reference(folder)


def note_drafts(engine):
    """Gives a list that gets (sequence, position of its last token, drafts, logits)."""
    drafter, noted, in_row, logits = engine._runner._drafter, [], {}, []
    admit, propose = drafter.admit, drafter.propose
    drafter._head.register_forward_hook(lambda *call: logits.append(call[2][1].float().cpu()))

    def noting_admit(sequences):
        in_row.update((each.row, each) for each in sequences)
        admit(sequences)

    def noting_propose(last, depth):
        logits.clear()
        drafts = propose(last, depth)
        places = last.places.rows.tolist(), last.places.positions.tolist()
        for row, *rest in zip(*places, drafts.tolist(), torch.stack(logits, 1), strict=True):
            if row >= 0:
                noted.append((in_row[row], *rest))
        return drafts

    drafter.admit, drafter.propose = noting_admit, noting_propose
    return noted


def errors_of(noted, plain):
    """Of the logits, as far as both have drafted the same."""
    errors = []
    for sequence, position, drafts, logits in noted:
        if position < len(sequence.tokens):  # else the step was launched after its end
            want_drafts, want = plain.draft(sequence.tokens[: position + 1], len(drafts))
            same = 1 + next((n for n, t in enumerate(drafts) if t != want_drafts[n]), len(drafts))
            errors.append(relative_error(logits[:same], want[:same]))
            assert errors[-1] > 1e-4 or drafts == want_drafts
    assert errors
    return errors


def sample(engine, prompts, max_tokens):
    options = {"temperature": 2.0, "logprobs": None}
    return drain(engine, [submit(engine, p, max_tokens, seed=len(p), **options) for p in prompts])


def assert_drafts_alike(folder, speculation, plain, device="cpu"):
    with start_drafting(folder, device, speculation, enforce_eager=device != "cpu") as engine:
        noted = note_drafts(engine)
        sample(engine, random_prompts([1, 11], VOCAB), 6)
    assert max(errors_of(noted, plain)) < 1e-4


def norm_weight(size):
    return 1 + 0.3 * torch.randn(size, generator=torch.Generator().manual_seed(size))


def without(tensors, *names):
    return {name: each for name, each in tensors.items() if name not in names}


def speculators(layer=(), **fields):
    return {
        "architectures": ["Eagle3Speculator"],
        "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
        "speculators_model_type": "eagle3",
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 2}]},
        "transformer_layer_config": layer_config(VOCAB, **dict(layer)),
        "draft_vocab_size": DRAFT_VOCAB,
        "target_hidden_size": None,
    } | fields


def layouts():
    """Each is a config, tensors, how they are saved, and what they mean."""
    reduced, whole = head_tensors(VOCAB, DRAFT_VOCAB), head_tensors(VOCAB, VOCAB)
    llama = layer_config(VOCAB, draft_vocab_size=DRAFT_VOCAB)
    numbered, usual = {"prefix": "layers.0."}, {"taps": USUAL_TAPS}
    halves = {n: t.half() if t.is_floating_point() else t for n, t in reduced.items()}
    config = llama | {"torch_dtype": "float16", "num_hidden_layers": LAYERS}
    yield "yuhuili", config, halves, {"pickled": True}, usual

    config = llama | {"rope_theta": 300.0, "eagle_config": {TAPS: [7, 0, 3]}}
    yield "SpecForge", config, reduced, {}, {"taps": [8, 1, 4], "rope_theta": 300}

    norms = {f"fc_norm.{tap}.weight": norm_weight(64).roll(tap) for tap in range(3)}
    config = llama | {"fc_norm": True, "norm_output": True}
    yield "a norm for each tap", config, reduced | norms, {}, usual | {"flags": ["norm_output"]}

    switches = {"use_aux_hidden_state": False, "use_input_layernorm_in_first_layer": False}
    config = layer_config(VOCAB, eagle_config=switches | {"use_last_layernorm": False, TAPS: [1]})
    lacking = "fc.weight", "lm_head.weight", "norm.weight", "midlayer.input_layernorm.weight"
    yield "nvidia, bare", config, without(whole, *lacking), numbered, {"taps": [-1]}

    rope = {"rope_type": "default", "rope_theta": 70.0}
    llama4 = {"model_type": "llama4_text", "intermediate_size": 8, "intermediate_size_mlp": INNER}
    config = layer_config(VOCAB, **llama4, rope_parameters=rope, eagle_config={TAPS: [1, 3, 4]})
    yield "nvidia, Llama 4", config, whole, numbered, usual | {"rope_theta": 70}

    meaning = {"taps": [0, 3, 8], "flags": ["norm_before_residual"]}
    yield "speculators", speculators(**{TAPS: [0, 3, 8]}), reduced, numbered, meaning

    extras = {f"midlayer.self_attn.{n}_norm.weight": norm_weight(HEAD_SIZE) for n in "qk"}
    extras |= {"input_norm.weight": norm_weight(192), "embed_tokens.weight": torch.eye(VOCAB, 64)}
    qwen = {"model_type": "qwen3"}
    config = speculators(qwen, norm_before_residual=False, norm_before_fc=True)
    yield "speculators, Qwen3", config, reduced | extras, numbered, usual

    narrow = head_tensors(VOCAB, DRAFT_VOCAB, hidden=32)
    narrow["embed_tokens.weight"] = torch.eye(VOCAB, 32)
    config = llama | {"hidden_size": 32, "target_hidden_size": 64}
    yield "narrower than its target", config, narrow, {}, usual


LAYOUTS = {name: rest for name, *rest in layouts()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_means_what_its_makers_mean(target, tmp_path, device, layout):
    (folder, reference), (config, tensors, saving, meaning) = target, LAYOUTS[layout]
    head = save_head(tmp_path, config, tensors, **saving)
    tensors = {n: t.float() if t.is_floating_point() else t for n, t in tensors.items()}
    assert_drafts_alike(
        folder, pinned(model=head), PlainHead(tensors, reference, **meaning), device
    )


def test_a_setting_replaces_the_taps(target, tmp_path):
    (folder, reference), head = target, write_head(tmp_path, VOCAB, DRAFT_VOCAB)
    plain = PlainHead(head_tensors(VOCAB, DRAFT_VOCAB), reference, [3, 6, -1])
    assert_drafts_alike(folder, pinned(model=head, eagle3_layers_to_capture=[5, -1, 2]), plain)


def test_a_head_says_how_many_drafts_it_is_good_for(target, tmp_path):
    head = save_head(tmp_path, speculators(), head_tensors(VOCAB, DRAFT_VOCAB))
    for given, depth in (({}, 2), ({"num_speculative_tokens": 4}, 4)):
        with start_drafting(target[0], speculation={"model": head} | given) as engine:
            assert engine.info.speculation == f"eagle3, up to {depth} a step"


def test_its_cache_holds_the_targets_states_through_all_that_can_happen(target, tmp_path, device):
    """Drafts that stand and fall, chunks, shared prefixes, preemption, and steps with no drafts."""
    (folder, reference), head = target, write_head(tmp_path, VOCAB, DRAFT_VOCAB)
    common, *ends = random_prompts([16, 1, 9, 3, 22], VOCAB)
    tight = {"kv_cache_max_tokens": 96, "max_model_len": 72, "max_num_batched_tokens": 13}
    speculation = pinned(model=head, max_concurrency=2)
    with start_drafting(
        folder, device, speculation, enforce_eager=device != "cpu", **tight
    ) as engine:
        noted = note_drafts(engine)
        answers = sample(engine, [common + end for end in ends], 26)
        (again,) = sample(engine, [common + ends[0] + answers[0].tokens], 4)
        stats = engine.stats()
    assert stats.preemptions and stats.accepted_tokens > 5 and again.num_cached >= 8
    plain = PlainHead(head_tensors(VOCAB, DRAFT_VOCAB), reference, [1, 2, 1])
    assert max(errors_of(noted, plain)) < 1e-4


@pytest.mark.parametrize("family", ["granite", "llama4_text", "qwen2_moe", "deepseek_v3"])
def test_any_family_can_be_the_target(tmp_path, device, family):
    folder, head = tmp_path / "target", write_head(tmp_path / "head", VOCAB, DRAFT_VOCAB)
    if family == "deepseek_v3":
        write_tiny_deepseek(folder, vocab_size=VOCAB)
    else:
        write_tiny_model(folder, family, vocab_size=VOCAB)
    plain = PlainHead(head_tensors(VOCAB, DRAFT_VOCAB), load_reference(folder), [1, 2, 1])
    assert_drafts_alike(folder, pinned(model=head), plain, device)


@pytest.mark.parametrize("window", [1, 5])
def test_a_target_whose_layers_all_slide_keeps_its_answers(tmp_path, device, window):
    """The head then sees no further than its target, whose old pages go to others."""
    folder = write_tiny_model(tmp_path / "target", "mistral", sliding_window=window)
    speculation, prompts = pinned(model=write_head(tmp_path / "head")), random_prompts([30, 4, 9])
    settings = {"block_size": 2, "enforce_eager": device != "cpu"}
    with start_drafting(folder, device, speculation, **settings) as engine:
        noted = note_drafts(engine)
        answers = generate(engine, prompts, 20)
    reference = load_reference(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)
    plain = PlainHead(head_tensors(), reference, [1, 2, 1], window=max(window - 1, 1))
    assert max(errors_of(noted[::5], plain)) < 1e-4


@pytest.mark.parametrize("format, bound", [("fp8", 0.2), ("nvfp4", 0.6)])
def test_a_quantized_head_drafts_nearly_alike_and_changes_no_answer(
    tmp_path, device, format, bound
):
    folder, head = write_tiny_model(tmp_path / "target"), write_head(tmp_path / "head")
    speculation, prompts = pinned(1, model=head, quantization=format), random_prompts([5, 12])
    with start_drafting(folder, device, speculation, enforce_eager=True) as engine:
        noted, output_layer = note_drafts(engine), engine._runner._drafter._head.lm_head
        answers = generate(engine, prompts, 6)
    reference = load_reference(folder)
    errors = errors_of(noted, PlainHead(head_tensors(), reference, [1, 2, 1]))
    assert min(errors) > 1e-3 and max(errors) < bound
    assert format in type(output_layer.weight).__name__.lower() or device != "cpu"
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)


def test_the_kernels_draft_alike(tmp_path, kernel_device):
    folder = write_tiny_model(tmp_path / "target", vocab_size=VOCAB)
    speculation = pinned(2, model=write_head(tmp_path / "head", VOCAB, DRAFT_VOCAB))
    with start_drafting(folder, kernel_device, speculation, enforce_eager=True) as engine:
        noted = note_drafts(engine)
        generate(engine, random_prompts([7], VOCAB), 3)
    plain = PlainHead(head_tensors(VOCAB, DRAFT_VOCAB), load_reference(folder), [1, 2, 1])
    assert max(errors_of(noted, plain)) < 1e-4
