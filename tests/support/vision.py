"""Tiny random vision models with tokenizers, and images for them."""

import base64
import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny_models import OF_FAMILY, TINY, write_random_weights
from tests.support.tiny_tokenizers import write_byte_level

VOCAB_SIZE = 320
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
_TEXT = TINY | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 1024}


def write_tiny_qwen_vl(folder, text=(), vision=(), **config_overrides):
    """A token is 28 pixels square, a window 2 x 2 tokens, and an image has 1 to 64 tokens."""
    marks = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    ids = _write_tokenizer(folder, marks.values(), _template(QWEN_IMAGE, QWEN_VIDEO))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    tower = {
        "depth": 3,
        "hidden_size": 48,
        "num_heads": 2,
        "intermediate_size": 52,
        "out_hidden_size": (_TEXT | dict(text))["hidden_size"],
        "window_size": 56,
        "fullatt_block_indexes": [1],
        "tokens_per_second": 2,
    }
    config = AutoConfig.for_model(
        "qwen2_5_vl",
        text_config=_TEXT | {"rope_parameters": rope} | dict(text),
        vision_config=tower | dict(vision),
        **{f"{name}_token_id": ids[mark] for name, mark in marks.items()} | config_overrides,
    )
    processor = {"min_pixels": 28 * 28, "max_pixels": 64 * 28 * 28}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return write_random_weights(folder, config, AutoModelForImageTextToText)


def write_tiny_idefics3(folder, family="idefics3"):
    """A tile is 32 pixels square and 4 tokens, and an image has up to 2 x 2 tiles and the whole."""
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    ids = _write_tokenizer(folder, marks, _template("<image>", ""))
    tower = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    config = AutoConfig.for_model(
        family,
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=tower,
        image_token_id=ids["<image>"],
        scale_factor=2,
        pad_token_id=None,
    )
    processor = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return write_random_weights(folder, config, AutoModelForImageTextToText)


def write_tiny_llama4(folder):
    """A tile is 32 pixels square and 4 tokens, and an image has up to 6 tiles and the whole."""
    marks = [f"<|reserved_{offset}|>" for offset in range(13)]
    marks[0:2] = "<|image_start|>", "<|image_end|>"
    marks[4:6] = "<|tile_x_separator|>", "<|tile_y_separator|>"
    marks[10], marks[12] = "<|image|>", "<|patch|>"
    ids = _write_tokenizer(folder, marks, _template("<|image|>", ""))
    tower = {
        "hidden_size": 32,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
        **dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 48),
    }
    config = AutoConfig.for_model(
        "llama4",
        text_config=_TEXT | OF_FAMILY["llama4_text"],
        vision_config=tower,
        boi_token_index=ids["<|image_start|>"],
        eoi_token_index=ids["<|image_end|>"],
        image_token_index=ids["<|patch|>"],
    )
    processor = {"size": {"height": 32, "width": 32}, "max_patches": 6}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return write_random_weights(folder, config, AutoModelForImageTextToText)


def random_image(width, height, seed=0):
    """Patches of colour, which survive resizing and JPEG better than noise does."""
    colours = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def file_bytes(image, format="PNG", **options):
    saved = io.BytesIO()
    image.save(saved, format, **options)
    return saved.getvalue()


def data_url(image, format="PNG", **options):
    encoded = base64.b64encode(file_bytes(image, format, **options)).decode()
    return f"data:image/{format.lower()};base64,{encoded}"


def _template(image, video):
    return (
        "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% elif part.type == 'video' %}}{video}"
        "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _write_tokenizer(folder, marks, template):
    path = str(write_byte_level(folder, chat_template=template) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(list(marks))
    tokenizer.save(path)
    return tokenizer.get_vocab()
