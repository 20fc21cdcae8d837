"""Sizes, pixels and tokens against transformers' processors."""

import json
import random
from dataclasses import asdict

import msgspec
import numpy as np
import pytest
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.support.seeing import recipe_of
from tests.support.vision import random_image
from tokenmill.errors import ModelError, RequestError, SettingsError
from tokenmill.media.recipes import pack_recipe, unpack_recipe
from tokenmill.media.recipes.base import Visual

TILES = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}}


def recipe_with(folder, family, processor, file="preprocessor_config.json", **settings):
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    (folder / file).write_text(json.dumps(processor))
    return recipe_of(folder, **settings)


def tokens_of(recipe, width, height, modality="image"):
    return len(recipe.lay_out(Visual(modality, width, height), None).token_ids)


@pytest.mark.parametrize(
    "least, most", [(3136, 12845056), (3136, 3136), (200704, 200704), (1, 900)]
)
def test_qwen_sizes_and_their_bound(tmp_path, least, most):
    """V4. Multiples of 14 are ties."""
    recipe = recipe_with(tmp_path, "qwen2_5_vl", {"min_pixels": least, "max_pixels": most})
    draw = random.Random(0)
    sides = [
        1,
        26,
        28,
        200,
        *range(14, 500, 14),
        *(int(2 ** draw.uniform(0, 13)) for _ in range(60)),
    ]
    for width in sides:
        for height in (each for each in sides if 1 / 200 <= each / width <= 200):
            rows, columns = recipe._grid(Visual("image", width, height))
            assert (28 * rows, 28 * columns) == smart_resize(height, width, 28, least, most)
            assert rows * columns <= recipe.most_tokens


def test_qwen_refuses_a_thread_of_an_image(tmp_path):
    """V4"""
    with pytest.raises(RequestError, match="300x1 pixels"):
        tokens_of(recipe_with(tmp_path, "qwen2_5_vl", {}), 300, 1)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_image_splitting": False}, {"do_resize": False}, {"resample": 2, "image_mean": 0.1}],
    ids=str,
)
def test_tiles_have_transformers_pixels(tmp_path, options):
    recipe = recipe_with(tmp_path, "idefics3", TILES | options)
    processor = transformers.Idefics3ImageProcessorPil(**TILES | options)

    def encode(text):
        return [recipe.placeholders["image"]] * text.count("<image>")

    for size in [(1, 1), (300, 1), (26, 28), (64, 64), (33, 97), (121, 80), (99, 100)]:
        image = random_image(*size)
        pixels = np.concatenate(list(recipe.lay_out(Visual("image", *size), encode).cut([image])))
        want = processor([image])["pixel_values"][0].transpose(0, 2, 3, 1)
        np.testing.assert_allclose(pixels * recipe.gain + recipe.bias, want, atol=1e-6)


@pytest.mark.parametrize(
    "file, processor",
    [
        ("preprocessor_config.json", {"max_pixels": 78400}),
        ("preprocessor_config.json", {"size": {"min_pixels": 3136, "max_pixels": 78400}}),
        ("preprocessor_config.json", {"size": {"longest_edge": 9**7}, "max_pixels": 78400}),
        ("processor_config.json", {"image_processor": {"size": {"longest_edge": 78400}}}),
    ],
)
def test_processor_files_of_each_release(tmp_path, file, processor):
    recipe = recipe_with(tmp_path, "qwen2_5_vl", processor, file)
    assert tokens_of(recipe, 900, 900) == tokens_of(recipe, 900, 900, "video") == 100


def test_options_of_the_engine_and_of_a_request(tmp_path):
    recipe = recipe_with(tmp_path, "qwen2_5_vl", {}, mm_processor_kwargs={"max_pixels": 784 * 900})
    assert tokens_of(recipe, 2000, 2000) == 900
    assert tokens_of(recipe.in_low_detail(), 2000, 2000) == 18 * 18
    assert tokens_of(recipe.for_request({"max_pixels": 784 * 4}), 2000, 2000) == 4
    for options, message in [
        ({"max_pixels": 784 * 901}, "started for 900"),
        ({"max_pixel": 1}, "did you mean 'max_pixels'"),
        ({"fps": 0}, "fps must be a number"),
        ({"size": {"longest_egde": 9}}, "did you mean 'longest_edge'"),
        ({"size": 3}, "size must be a mapping"),
        ([], "must be a mapping"),
    ]:
        with pytest.raises(RequestError, match=message):
            recipe.for_request(options)
    with pytest.raises(SettingsError, match="this model takes max_pixels"):
        recipe_of(tmp_path, mm_processor_kwargs={"crop": True})


def test_a_request_cannot_ask_for_more_tiles_than_the_engine_has(tmp_path):
    recipe = recipe_with(tmp_path, "smolvlm", {"size": {"longest_edge": 800}})
    whole = recipe.for_request({"do_image_splitting": False})
    assert recipe.for_request({"size": {"longest_edge": 896}}).longest_edge == 896  # still 4 x 4
    for each, more in [
        (recipe, {"size": {"longest_edge": 897}}),
        (whole, {"do_image_splitting": True}),
    ]:
        with pytest.raises(RequestError, match="was started for"):
            each.for_request(more)


@pytest.mark.parametrize(
    "processor", [{"image_std": 0}, {"image_mean": [1, 2]}, {"resample": 9}, {"max_pixels": -1}]
)
def test_a_broken_processor_file(tmp_path, processor):
    with pytest.raises(ModelError, match="image processor in"):
        recipe_with(tmp_path, "qwen2_5_vl", processor)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "llama4"])
def test_a_recipe_can_go_to_another_process(tmp_path, family):
    recipe = recipe_with(tmp_path, family, {})
    arrived = unpack_recipe(msgspec.msgpack.decode(msgspec.msgpack.encode(pack_recipe(recipe))))
    assert type(arrived) is type(recipe)
    assert json.dumps(asdict(arrived)) == json.dumps(asdict(recipe))


def llama4_recipe(folder, **options):
    tower = {"image_size": 336}
    transformers.AutoConfig.for_model("llama4", vision_config=tower).save_pretrained(folder)
    return recipe_of(folder, mm_processor_kwargs=options)


def test_llama4_marks_the_rows_and_columns_of_its_tiles(tmp_path):
    start, end, column, row, whole, tile = 200080, 200081, 200084, 200085, 200090, [200092] * 144
    recipe = llama4_recipe(tmp_path)
    small, large = (recipe.lay_out(Visual("image", side, side), None) for side in (336, 337))
    assert small.token_ids == [start, whole, *tile, end]
    assert large.token_ids == [start, *[*tile, column, *tile, row] * 2, whole, *tile, end]
    assert [large.token_ids[each.start : each.stop] for each in large.spans] == [tile] * 5


@pytest.mark.parametrize(
    "size, reds",
    [((800, 400), [-0.084, 0.226, -0.694, -0.836, -0.728, -0.915, 0.048]), ((50, 20), [-0.582])],
)
def test_llama4_tiles_have_the_order_and_padding_of_its_processors(tmp_path, size, reds):
    """Each tile's mean, as transformers 5.27 gave it with torchvision 0.29."""
    recipe = llama4_recipe(tmp_path)
    tiles = recipe.lay_out(Visual("image", *size), None).cut([random_image(*size)])
    assert [each[..., 0].mean() / 127.5 - 1 for each in tiles] == pytest.approx(reds, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"max_patches": 5, "resize_to_max_canvas": True}])
def test_llama4_tiles_are_its_processors(tmp_path, options):
    pytest.importorskip("torchvision")
    recipe, draw = llama4_recipe(tmp_path, **options), random.Random(0)
    processor = transformers.Llama4ImageProcessor(**options)
    sizes = [(1, 1), (300, 1), (336, 672), (337, 336), (1280, 720), (20, 3000)]
    for size in sizes + [(draw.randint(1, 2000), draw.randint(1, 2000)) for _ in range(30)]:
        image = random_image(*size)
        want = processor(image, return_tensors="pt")
        layout = recipe.lay_out(Visual("image", *size), None)
        got = np.concatenate(list(layout.cut([image]))) * recipe.gain + recipe.bias
        assert list(recipe._canvas(size)[::-1]) == want.aspect_ratios[0].tolist()
        # torchvision rounds each of its two passes otherwise, and the result is in bfloat16.
        np.testing.assert_allclose(got, want.pixel_values.permute(0, 2, 3, 1).float(), atol=0.025)
