"""Vision models against transformers, from PIL images to logits."""

import json

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from tests.support.checkpoints import (
    WEIGHTS_ONLY,
    change_config,
    change_tensors,
    copy_checkpoint,
    expected_of,
    tensors_of,
)
from tests.support.engines import Illustrated, generate, logits_by_position, start_engine
from tests.support.numerics import relative_error
from tests.support.seeing import (
    PLAIN_IDS,
    Illustrator,
    Reference,
    Video,
    assert_sees_as_reference,
    recipe_of,
)
from tests.support.vision import (
    random_image,
    write_tiny_idefics3,
    write_tiny_llama4,
    write_tiny_qwen_vl,
)
from tokenmill.errors import ModelError
from tokenmill.media.assembly import Assembly
from tokenmill.media.pictures import Picture
from tokenmill.media.recipes.base import Visual
from tokenmill.scheduler.plan import Encoding

GAP = 0.043  # what quantizing activations adds to the producer's checkpoint
ONE_IMAGE = [[5, 6], random_image(90, 140), [7, 8, 9]]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_qwen_vl(tmp_path_factory.mktemp("qwen"))


def start(folder, device="cpu", **settings):
    return start_engine(folder, device, vocab_size=PLAIN_IDS, **settings)


def test_qwen_with_images_of_all_sizes_beside_text(qwen, device):
    """V4, V6 and V7. On a GPU these steps are graphs."""
    prompts = [
        ONE_IMAGE,
        [[3, 4, 5, 6]],
        [random_image(1, 1, 1), [9], random_image(26, 28, 2), [9], random_image(199, 1, 3), [4]],
        [[1], random_image(500, 300, 4)],
    ]
    with start(qwen, device) as engine:
        assert_sees_as_reference(engine, qwen, prompts)


@pytest.mark.parametrize("count, fps", [(4, 2.0), (5, 0.7), (8, 3.0), (1, 2.0)])
def test_qwen_with_a_video(qwen, count, fps):
    if fps != 2 and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("5.17 rounds the seconds between frames down, unlike 5.27")
    frames = [random_image(60, 90, seed) for seed in range(count)]
    with start(qwen, max_num_batched_tokens=7) as engine:
        assert_sees_as_reference(engine, qwen, [[[1], Video(frames, fps), [2], *ONE_IMAGE]])


@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "llama4"])
def test_transformers_tower(tmp_path, family, device):
    is_llama = family == "llama4"
    folder = write_tiny_llama4(tmp_path) if is_llama else write_tiny_idefics3(tmp_path, family)
    prompts = [ONE_IMAGE, [[3, 4]], [random_image(300, 1, 1), [9], random_image(50, 50, 2), [4]]]
    with start(folder, device, max_num_batched_tokens=50) as engine:
        assert_sees_as_reference(engine, folder, prompts)


def test_through_the_kernels(tmp_path, kernel_device):
    folder = write_tiny_qwen_vl(tmp_path, {"num_hidden_layers": 1}, {"depth": 2})
    with start(folder, kernel_device) as engine:
        assert_sees_as_reference(engine, folder, [[[5], random_image(84, 28), [7]]], 2)


@pytest.mark.parametrize(
    "dtype, tolerance", [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 0.03)]
)
def test_features_in_value_and_order(qwen, tmp_path, dtype, tolerance, device):
    """V7: no grid here fills its windows, and the stream's squares overflow float16."""
    folder = copy_checkpoint(qwen, tmp_path)
    name = "visual.patch_embed.proj.weight"
    change_tensors(folder, {name: 500 * tensors_of(folder)[name]})
    parts = [random_image(140, 84), random_image(28, 196, 1), random_image(196, 196, 2)]
    reference = Reference(folder)
    inputs = reference.inputs(parts)
    want = reference.model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])

    pictures = Illustrator(folder)(parts).media.pictures
    with start(folder, device, dtype=dtype) as engine, torch.inference_mode():
        encoder = engine._runner.encoder
        encoder.encode([Encoding(p.pixels, np.arange(p.start, p.stop)) for p in pictures])
        got = encoder._features[: pictures[-1].stop]
    assert max(map(relative_error, got, want.pooler_output)) < tolerance


def stored_image_prompt(folder):
    """The producer's patches are random numbers, so here they become pixels that are not bytes."""
    expected, recipe = expected_of(folder), recipe_of(folder)
    _, rows, columns = expected["image_grid_thw"].tolist()
    patches = load_file(folder / "expected.safetensors")["pixel_values"].float()
    cut = patches.view(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14).permute(5, 0, 2, 6, 1, 3, 7, 4)
    normalized = cut.reshape(2, rows * 14, columns * 14, 3).double().numpy()
    pixels = ((normalized - recipe.bias) / recipe.gain).astype(np.float32)

    ids, tokens = expected["image_input_ids"].tolist(), rows * columns // 4
    first = ids.index(recipe.placeholders["image"])
    layout = recipe.lay_out(Visual("image", columns * 14, rows * 14), None)
    assembly = Assembly.of(ids[: first + 1] + ids[first + tokens :], {first: layout})
    assert assembly.token_ids == ids
    return Illustrated(ids, assembly.media([Picture.of(pixels, first, tokens)]))


@pytest.mark.parametrize("prefix", ["", "image_"], ids=["text", "image"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fp8_checkpoint_matches_its_producer(checkpoints, prefix, dtype, device):
    folder = checkpoints / "modelopt-qwen25vl-fp8"
    expected = expected_of(folder)
    prompt = stored_image_prompt(folder) if prefix else expected["input_ids"].tolist()
    want = expected[f"{prefix}logits_weight_only"]

    def logits(**settings):
        with start_engine(folder, device, dtype=dtype, **settings) as engine:
            assert engine.info.weight_format == "fp8"
            return logits_by_position(engine, prompt)

    assert relative_error(logits(**WEIGHTS_ONLY), want) < (1e-4 if dtype == "float32" else 0.03)
    quantized = logits()
    assert relative_error(quantized, want) < 1.3 * GAP
    if dtype == "float32":
        errors = list(map(relative_error, quantized, expected[f"{prefix}logits_fake_quant"]))
        assert min(errors[prompt.media.pictures[0].start if prefix else 0 :]) < 1e-4


def test_config_as_published(tmp_path):
    """Flat, with RoPE of type mrope, a tied head, and the processor's older spelling."""
    folder = write_tiny_qwen_vl(tmp_path / "tied", tie_word_embeddings=True)
    flat = copy_checkpoint(folder, tmp_path / "flat")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"model_type": "qwen2_5_vl", "tie_word_embeddings": True, "text_config": None}
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    change_config(flat, **text, rope_theta=rope["rope_theta"], rope_scaling=scaling)
    assert "lm_head.weight" not in tensors_of(flat)
    with start(flat) as engine:
        assert_sees_as_reference(engine, folder, [ONE_IMAGE])


@pytest.mark.parametrize(
    "names",
    [
        {"model.": "model.language_model.", "visual.": "model.visual."},
        {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    ],
)
def test_tensors_under_other_releases_names(qwen, tmp_path, names):
    folder, tensors = copy_checkpoint(qwen, tmp_path), tensors_of(qwen)
    for old, new in names.items():
        found = [name for name in tensors if name.startswith(old)]
        renamed = {name.replace(old, new, 1): tensors[name] for name in found}
        change_tensors(folder, dict.fromkeys(found) | renamed)
    with start(folder) as engine:
        assert_sees_as_reference(engine, qwen, [ONE_IMAGE])


@pytest.mark.parametrize(
    "write, module",
    [
        (write_tiny_qwen_vl, "visual.blocks.0.mlp.up_proj"),
        (write_tiny_idefics3, "model.vision_model.encoder.layers.0.mlp.fc1"),
    ],
)
def test_a_tower_that_is_stored_quantized(tmp_path, write, module):
    decoded, name = write(tmp_path / "decoded"), f"{module}.weight"
    folder = copy_checkpoint(decoded, tmp_path / "stored")
    codes, scale = (64 * tensors_of(folder)[name]).to(torch.float8_e4m3fn), torch.tensor(1 / 64)
    change_tensors(decoded, {name: codes.float() * scale})
    change_tensors(folder, {name: codes, f"{name}_scale": scale, f"{module}.input_scale": scale})
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with start(folder, **WEIGHTS_ONLY) as engine:
        assert_sees_as_reference(engine, decoded, [ONE_IMAGE])


def test_llama4_exported_as_its_language_model_alone(tmp_path):
    whole = write_tiny_llama4(tmp_path / "whole")
    folder, tensors, prefix = (
        copy_checkpoint(whole, tmp_path / "part"),
        tensors_of(whole),
        "language_model.",
    )
    kept = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    change_tensors(folder, dict.fromkeys(tensors) | kept)
    with pytest.raises(ModelError, match=r"no vision tower .* set language_model_only"):
        start(folder)
    with start(folder, language_model_only=True) as engine:
        assert_sees_as_reference(engine, whole, [[[3, 4, 5]]])


@pytest.mark.parametrize("write", [write_tiny_qwen_vl, write_tiny_idefics3, write_tiny_llama4])
def test_no_tower_is_loaded_if_no_image_is_allowed(tmp_path, write):
    folder = write(tmp_path)
    with start(folder, limit_mm_per_prompt={"image": 0, "video": 0}) as engine:
        assert engine._runner.model.vision is None
        assert_sees_as_reference(engine, folder, [[[3, 4, 5]]])


@pytest.mark.parametrize("write", [write_tiny_qwen_vl, write_tiny_idefics3, write_tiny_llama4])
def test_random_weights_with_only_the_language_model_quantized(tmp_path, write, device):
    folder = write(tmp_path)
    with start(folder, device, load_format="dummy", quantization="fp8") as engine:
        (answer,) = generate(engine, [Illustrator(folder)(ONE_IMAGE)], 3)
        tower, cost = engine._runner.model.vision, engine.info.cost
    assert np.isfinite(answer.logprobs).all()
    assert all(getattr(m, "wanted_input", None) is None for m in tower.modules())
    assert set(cost.layer_flops) == {"fp8"} | ({"float32"} if write is write_tiny_llama4 else set())


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"vision_config": {"hidden_act": "gelu"}}, "activation must be 'silu'"),
        ({"vision_config": {"num_heads": 0}}, "num_heads is 0"),
        ({"vision_config": {"out_hidden_size": 8}}, "out_hidden_size must be 64"),
        ({"vision_config": {"depth": 2}}, r"does not account for: visual\.blocks\.2"),
        ({"text_config": {"rope_parameters": {"mrope_section": [2, 2, 2]}}}, "add up to 8"),
        ({"architectures": ["Qwen2_5_VLForSequenceClassification"]}, "vision models of type"),
    ],
)
def test_unsupported_configs(qwen, overrides, message):
    with pytest.raises(ModelError, match=message):
        start(qwen, hf_overrides=overrides)
