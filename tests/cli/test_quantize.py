"""What `tokenmill quantize` writes and reports."""

import itertools
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import change_config, change_tensors
from tests.support.engines import load_reference, reference_logits
from tests.support.latent import write_tiny_deepseek
from tests.support.tiny_llm import VOCAB_SIZE, answer, greedy, open_llm, write_tiny_chat_model
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_tokenizers import write_sentencepiece
from tokenmill.config.settings import Settings
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools import logits
from tokenmill.tools.logits import open_scorer
from tokenmill.tools.quantize import job, shards, source

IDS = list(range(3, 200, 5))
TEXTS = ["the cat sat on the mat and then it sat on the hat", "hello world hello again"]
CPU = ("--device", "cpu", "--dtype", "float32")
QUICK = (*CPU, "--no-quality")
LAYER = "model.layers.1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_chat_model(tmp_path_factory.mktemp("model"), family="qwen3")


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(job, "CALIBRATION_TOKENS", 1024)
    monkeypatch.setattr(job, "QUALITY_TOKENS", 512)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.jsonl").write_text("".join(f'{{"text": "{each}"}}\n' for each in TEXTS))
    return "text.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def logits_of(folder, **settings):
    with open_scorer(folder, Settings(device="cpu", dtype="float32", **settings), 64) as scorer:
        return scorer.logits(IDS)


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def figure(label, report):
    return float(re.search(rf"{label} +([\d.]+)", report)[1])


def edited(model, folder, name, edit):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors[name])
    save_file(tensors, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("weights", ["fp8", "nvfp4"])
@pytest.mark.parametrize(
    "family, overrides",
    [
        ("llama", {"tie_word_embeddings": True}),
        *((family, {}) for family in ("qwen2", "qwen3", "mixtral", "qwen2_moe", "granitemoe")),
        ("llama4_text", {}),
    ],
)
def test_it_writes_the_numbers_of_quantizing_on_load(
    tokenmill, tmp_path, out, monkeypatch, weights, family, overrides
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    monkeypatch.setattr("tokenmill.quant.formats.base._BAND_WEIGHTS", 1000)
    folder = write_tiny_model(tmp_path / "model", family, **overrides)
    assert tokenmill("quantize", folder, out, "--format", weights, *QUICK).code == 0

    want = logits_of(folder, quantization=weights)
    torch.testing.assert_close(logits_of(out), want, atol=1e-4, rtol=0)
    assert (want - logits_of(folder)).abs().max() > 0.05
    index = json.loads((out / "model.safetensors.index.json").read_text())
    held = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    assert len(held) > 2
    assert index["weight_map"] == {name: file for file in held for name in held[file]}


@pytest.mark.parametrize(
    "sample, flags",
    [
        ("ct-llama-fp8-dynamic", "--format fp8"),
        ("ct-llama-nvfp4", "--format nvfp4 --calibration text.jsonl"),
        ("ct-qwen3-nvfp4a16", "--format nvfp4"),
        ("ct-qwen3moe-fp8-dynamic", "--format fp8"),
    ],
)
def test_it_writes_what_the_formats_own_producer_does(
    tokenmill, tmp_path, out, text, checkpoints, sample, flags
):
    config = json.loads((checkpoints / sample / "config.json").read_text())
    theirs = config.pop("quantization_config")
    experts = {"num_experts": config["num_local_experts"]} if "moe" in sample else {}
    folder = write_tiny_chat_model(tmp_path / "model", family=config["model_type"], **experts)
    assert tokenmill("quantize", folder, out, *flags.split(), *QUICK).code == 0

    def agrees(ours, theirs):
        if isinstance(ours, dict):
            return all(agrees(ours[key], theirs[key]) for key in ours)
        return sorted(ours) == sorted(theirs) if isinstance(ours, list) else ours == theirs

    def layout(folder):
        tensors = load_file(folder / "model.safetensors").items()
        return {
            name: (t.dim(), t.itemsize == 1 and t.dtype) for name, t in tensors if LAYER in name
        }

    assert agrees(quantization_of(out), theirs)
    assert layout(out) == layout(checkpoints / sample)


def test_calibrated_scales_fit_the_values_inside_transformers(tokenmill, model, out, text):
    flags = "--format", "nvfp4", "--kv-cache", "fp8", "--calibration", text
    result = tokenmill("quantize", model, out, *flags, *QUICK)
    assert result.code == 0 and "scales from so few may clip" in result.err

    reference, peaks = load_reference(model), {}

    def record(name, x):
        peaks[name] = max(peaks.get(name, 0), x.abs().max().item())

    for name, module in reference.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: record(name, *x))
    for ids in Tokenizer(model, trust_remote_code=False).encode_batch(TEXTS):
        cache = reference(torch.tensor([ids]), use_cache=True).past_key_values
        for index, layer in enumerate(cache.layers):
            record(f"model.layers.{index}.self_attn.k_scale", layer.keys)
            record(f"model.layers.{index}.self_attn.v_scale", layer.values)

    tensors = load_file(out / "model.safetensors")
    assert len(peaks) == 2 * 9
    for name, peak in peaks.items():
        if name.endswith("_proj"):
            assert 6 * 448 / tensors[f"{name}.input_global_scale"].item() == pytest.approx(
                peak, 1e-4
            )
        else:
            assert 448 * tensors[name].item() == pytest.approx(2 * peak, 1e-4)


def test_experts_share_an_input_scale_though_some_are_never_reached(
    tokenmill, tmp_path, out, text, device
):
    sizes = {"num_local_experts": 40, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    model = write_tiny_chat_model(tmp_path / "model", family="granitemoe", **sizes)
    flags = "--format", "nvfp4", "--calibration", text, "--device", device, "--dtype", "float32"
    result = tokenmill("quantize", model, out, *flags)
    assert result.code == 0 and "the experts are written singly" in result.err
    assert 0 < figure("KL divergence", result.out) < 0.5

    reference, calls = load_reference(model), []
    experts = reference.model.layers[0].block_sparse_moe
    experts.register_forward_pre_hook(lambda _, x: calls.append(x[0][0]))
    for ids in Tokenizer(model, trust_remote_code=False).encode_batch(TEXTS):
        reference(torch.tensor([ids]))
    x, original = torch.cat(calls), load_file(model / "model.safetensors")
    block = "model.layers.0.block_sparse_moe"
    chosen = (x @ original[f"{block}.router.layer.weight"].T).argmax(dim=1)
    gate, up = (original[f"{block}.input_linear.weight"][chosen] @ x[..., None]).chunk(2, dim=1)
    peaks = {"gate": x, "up": x, "down": gate * gate.sigmoid() * up}

    written = load_file(out / "model.safetensors")
    assert len(chosen.unique()) < 40
    for expert, part in itertools.product(range(40), peaks):
        scale = written[f"{block}.experts.{expert}.{part}_proj.input_global_scale"].item()
        assert 6 * 448 / scale == pytest.approx(peaks[part].abs().max().item(), 1e-4)
    assert quantization_of(out)["ignore"] == ["lm_head", f"{block}.router.layer"]


@pytest.mark.parametrize("weights", ["fp8", "nvfp4"])
def test_deepseek_keeps_the_latents_projection_and_its_prediction_layer(
    tokenmill, tmp_path, out, text, weights, device
):
    model = write_sentencepiece(write_tiny_deepseek(tmp_path / "model", vocab_size=VOCAB_SIZE))
    want = reference_logits(load_reference(model), IDS)
    layers = json.loads((model / "config.json").read_text())["num_hidden_layers"]
    predictor = f"model.layers.{layers}.eh_proj"
    change_tensors(model, {f"{predictor}.weight": torch.ones(16, 32)})
    change_config(model, num_nextn_predict_layers=1)
    flags = "--format", weights, "--calibration", text, "--device", device, "--dtype", "float32"

    refused = tokenmill("quantize", model, out, *flags, "--kv-cache", "fp8")
    assert "caches latents" in refused.errors[0] and not out.exists()
    assert tokenmill("quantize", model, out, *flags).code == 0

    torch.testing.assert_close(logits_of(model), want, atol=1e-4, rtol=0)
    on_load = logits_of(model, quantization=weights)
    torch.testing.assert_close(logits_of(out), on_load, atol=1e-4, rtol=0)
    assert (on_load - want).abs().max() > 0.05
    kept = {predictor, f"{LAYER}.self_attn.kv_b_proj", f"{LAYER}.mlp.gate"}
    assert kept < set(quantization_of(out)["ignore"])


def test_each_step_of_quantization_shows_in_the_report(tokenmill, model, tmp_path, device):
    """Also that each checkpoint runs in the engine, on every device."""
    (tmp_path / "text").write_text(" ".join(f"the {n} cat sat on Mat{n % 7}" for n in range(99)))
    recipes = ["fp8", "fp8 --kv-cache fp8", "nvfp4", "nvfp4 --calibration text"]
    divergences = []
    for index, recipe in enumerate(recipes):
        out = tmp_path / str(index)
        result = tokenmill("quantize", model, out, "--device", device, "--format", *recipe.split())
        assert result.code == 0 and not result.err
        assert re.search(r"Measured on +512 tokens of Python .* part 1 of 2", result.out)
        assert ("part 2 of 2" in result.out) == ("--kv-cache" in recipe)
        before, after = ((each / "model.safetensors").stat().st_size / 1e6 for each in (model, out))
        assert f"{before:.1f} MB -> {after:.1f} MB" in result.out
        divergences.append(figure("KL divergence", result.out))
        with open_llm(out, device=device, enforce_eager=True, max_num_seqs=1) as llm:
            assert len(answer(llm, "the cat", greedy(max_tokens=2)).token_ids) == 2
    assert 0 < divergences[0] < divergences[1] < divergences[2] < divergences[3] < 0.3
    assert figure("Before Blackwell .* KL", result.out) == divergences[2]


def test_quality_is_never_measured_on_the_calibration_text(tokenmill, model, out, text):
    shutil.copy(text, "copy.jsonl")
    flags = "--format", "nvfp4", "--calibration", text, "--quality-text", "copy.jsonl"
    result = tokenmill("quantize", model, out, *flags, *CPU)
    assert result.errors == [
        "error: copy.jsonl holds too little text besides what calibration uses"
    ]


def test_calibration_that_has_no_use_is_not_passed_over_in_silence(tokenmill, model, out, text):
    result = tokenmill("quantize", model, out, "--format", "fp8", "--calibration", text, *QUICK)
    assert result.code == 0 and "warning: --calibration is not used" in result.err
    assert "Calibrated" not in result.out


def test_layers_that_do_not_fit_stay_as_they_are(tokenmill, tmp_path, out):
    folder = write_tiny_model(tmp_path / "model", intermediate_size=100)
    result = tokenmill("quantize", folder, out, "--format", "nvfp4", *CPU)
    unfit = [f"model.layers.{layer}.mlp.down_proj" for layer in (0, 1)]
    assert result.code == 0 and ", ".join(unfit) in result.out
    assert "quality will not be measured" in result.err and "has no tokenizer" in result.err
    assert quantization_of(out)["ignore"] == ["lm_head", *unfit]
    before, after = (load_file(each / "model.safetensors") for each in (folder, out))
    for module in [*unfit, "lm_head", "model.embed_tokens", "model.norm"]:
        assert after[f"{module}.weight"].equal(before[f"{module}.weight"])
    want = logits_of(folder, quantization="nvfp4")
    torch.testing.assert_close(logits_of(out), want, atol=1e-4, rtol=0)


def test_companions_are_carried_over_and_stale_weights_are_not(tokenmill, model, tmp_path, out):
    folder = shutil.copytree(model, tmp_path / "model")
    kept = ["LICENSE", "README.md", "tokenizer.model", "additional_chat_templates/tools.jinja"]
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
    stale += ["model.safetensors.index.json", "original/tokenizer.model", "model.gguf"]
    (tmp_path / "blob").write_text("{}")
    for name in kept + stale:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(tmp_path / "blob")  # as in the Hub's cache
    assert tokenmill("quantize", folder, out, "--format", "fp8", *QUICK).code == 0
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {str(path.relative_to(out)) for path in files} == {
        *kept,
        *(p.name for p in model.iterdir()),
    }
    assert {path.lstat().st_mode for path in files} == {(tmp_path / "blob").stat().st_mode}


def test_a_text_in_the_models_folder_is_not_carried_over(tokenmill, model, tmp_path, out):
    folder = shutil.copytree(model, tmp_path / "model")
    for name, content in zip(("calibration.txt", "quality.txt"), TEXTS, strict=True):
        (folder / name).write_text(content)
    texts = "--calibration", "model/calibration.txt", "--quality-text", "model/quality.txt"
    assert tokenmill("quantize", folder, out, "--format", "nvfp4", *texts, *CPU).code == 0
    assert {path.name for path in out.iterdir()} == {path.name for path in model.iterdir()}


@pytest.mark.parametrize(
    "config, flags, message",
    [
        ({"quantization_config": {"quant_method": "awq"}}, "", "is already quantized"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "", "is not supported"),
        ({}, "--calibration absent.txt", "cannot read absent.txt: No such file"),
        ({}, "--calibration .", "cannot read .: Is a directory"),
        ({}, "--calibration empty.txt", "empty.txt holds no text"),
        ({}, "--calibration chat.jsonl", "chat.jsonl, line 1: message 0 must be"),
        ({}, "--quality-text empty.txt", "empty.txt holds no text"),
        ({}, "--quality-text chat.jsonl --no-quality", "keep one"),
        ({}, "--device tpu", "device"),
    ],
)
def test_a_mistake_is_refused_before_the_download(
    tokenmill, model, tmp_path, out, monkeypatch, config, flags, message
):
    monkeypatch.delattr(source.Source, "download")
    folder = shutil.copytree(model, tmp_path / "model")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "chat.jsonl").write_text('{"messages": ["hello"]}')
    result = tokenmill("quantize", folder, out, "--format", "nvfp4", *flags.split())
    assert result.code == 1 and message in result.errors[0] and not out.exists()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", [f"{LAYER}.mlp.up_proj.weight", "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_named(tokenmill, model, tmp_path, out, name, value):
    folder = edited(model, tmp_path / "model", name, lambda tensor: tensor[7].fill_(value))
    result = tokenmill("quantize", folder, out, "--format", "fp8", "--kv-cache", "fp8", *CPU)
    assert f"tensor {name} in {folder} holds NaN or infinity" in result.errors[0]
    assert list(tmp_path.iterdir()) == [folder]


def test_an_activation_that_is_not_finite_is_named(tokenmill, model, tmp_path, out):
    name = f"{LAYER}.post_attention_layernorm.weight"
    folder = edited(model, tmp_path / "model", name, lambda tensor: tensor.fill_(1e30))
    result = tokenmill("quantize", folder, out, "--format", "fp8", "--kv-cache", "fp8", *CPU)
    assert f"the inputs of {LAYER}.mlp.down_proj are not finite" in result.errors[0]
    assert not out.exists()

    result = tokenmill("quantize", folder, out, "--format", "fp8", *CPU)
    assert "the checkpoint is written, but" in result.errors[0] and "not finite" in result.errors[0]


@pytest.mark.parametrize("shortage", ["foreseen", "midway"])
def test_a_model_too_large_to_run_is_still_converted(tokenmill, model, out, monkeypatch, shortage):
    if shortage == "foreseen":
        monkeypatch.setattr(logits.psutil, "virtual_memory", lambda: SimpleNamespace(available=9))
    else:
        monkeypatch.setattr(logits.Scorer, "hidden", lambda *_: torch.empty(1 << 60))
    result = tokenmill("quantize", model, out, "--format", "fp8", "--kv-cache", "fp8", *CPU)
    assert "cannot calibrate, as the model does not fit" in result.errors[0] and not out.exists()

    result = tokenmill("quantize", model, out, "--format", "fp8", *CPU)
    assert result.code == 0 and "quality is not measured: the model does not fit" in result.err
    assert "Size" in result.out and quantization_of(out)
