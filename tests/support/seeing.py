"""Prompts with images for the engine itself, and asking transformers the same.

A prompt is given in parts: lists of token ids, PIL images and `Video`s.
"""

import json
from functools import partial
from typing import NamedTuple

import torch
import transformers

from tests.support.engines import Illustrated, generated_logits
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.media.assembly import Assembly
from tokenmill.media.recipes import load_recipe
from tokenmill.media.recipes.base import Visual
from tokenmill.text.tokenizer import Tokenizer

PLAIN_IDS = 283  # the tiny models' placeholders come after these, and transformers refuses strays


class Video(NamedTuple):
    frames: list
    fps: float = 2.0


def recipe_of(folder, **settings):
    config = load_config(folder, overrides=None, trust_remote_code=False)
    return load_recipe(folder, config, Settings(**settings))


class Illustrator:
    def __init__(self, folder, **settings):
        self.recipe, self._encode = recipe_of(folder, **settings), None
        if (folder / "tokenizer.json").is_file():
            tokenizer = Tokenizer(folder, trust_remote_code=False)
            self._encode = partial(tokenizer.encode, add_special_tokens=False)

    def __call__(self, parts):
        ids, layouts, frames = [], {}, []
        for part in parts:
            if isinstance(part, list):
                ids += part
                continue
            modality, (own, fps) = (
                ("video", part) if type(part) is Video else ("image", ([part], 0))
            )
            visual = Visual(modality, *own[0].size, len(own), fps)
            layouts[len(ids)] = self.recipe.lay_out(visual, self._encode)
            frames.append(own)
            ids.append(0)
        if not layouts:
            return ids
        assembly = Assembly.of(ids, layouts)
        pictures = [each for pair in enumerate(frames) for each in assembly.pictures(*pair)]
        return Illustrated(assembly.token_ids, assembly.media(pictures))


class Reference:
    """transformers, from its own image processor to its logits."""

    def __init__(self, folder, dtype=torch.float32):
        self.folder = folder
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager"
        )
        self.config = self.model.config
        self._options = json.loads((folder / "preprocessor_config.json").read_text())

    @torch.inference_mode()
    def logits(self, parts):
        return self.model(**self.inputs(parts)).logits[0].float()

    def inputs(self, parts):
        others = {"qwen2_5_vl": self._qwen_inputs, "llama4": self._llama4_inputs}
        return others.get(self.config.model_type, self._idefics3_inputs)(parts)

    def _llama4_inputs(self, parts):
        """From our own tiles, as its processor needs torchvision. Another test compares the two."""
        prompt = Illustrator(self.folder)(parts)
        if not isinstance(prompt, Illustrated):
            return {"input_ids": torch.tensor([prompt])}
        tiles = torch.cat([torch.tensor(each.pixels) for each in prompt.media.pictures])
        pixels = tiles.permute(0, 3, 1, 2) / 127.5 - 1
        return {"input_ids": torch.tensor([prompt]), "pixel_values": pixels}

    def _qwen_inputs(self, parts):
        processor = transformers.Qwen2VLImageProcessorPil(**self._options)
        ids, kinds, more = [], [], {}
        for part in parts:
            if isinstance(part, list):
                tokens, kind, found = part, 0, {}
            elif type(part) is Video:
                pixels, grid = _video_patches(processor, part.frames)
                tokens, kind = [self.config.video_token_id] * (len(pixels) // 4), 2
                seconds = torch.tensor([2 / part.fps])
                found = {
                    "pixel_values_videos": pixels,
                    "video_grid_thw": grid,
                    "second_per_grid_ts": seconds,
                }
            else:
                found = processor(part, return_tensors="pt")
                tokens, kind = [self.config.image_token_id] * (len(found.pixel_values) // 4), 1
            ids, kinds = ids + tokens, kinds + [kind] * len(tokens)
            for name, tensor in found.items():
                more.setdefault(name, []).append(tensor)
        joined = {name: torch.cat(tensors) for name, tensors in more.items()}
        return joined | {
            "input_ids": torch.tensor([ids]),
            "mm_token_type_ids": torch.tensor([kinds]),
        }

    def _idefics3_inputs(self, parts):
        tower = self.config.vision_config
        processor = transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessorPil(**self._options),
            transformers.TokenizersBackend.from_pretrained(self.folder),
            image_seq_len=(tower.image_size // tower.patch_size // self.config.scale_factor) ** 2,
        )
        ids, pixels = [], []
        for part in parts:
            if not isinstance(part, list):
                found = processor(
                    text="<image>", images=[part], add_special_tokens=False, return_tensors="pt"
                )
                part = found.input_ids[0].tolist()
                pixels.append(found.pixel_values)
            ids += part
        images = {"pixel_values": torch.cat(pixels, dim=1)} if pixels else {}
        return images | {"input_ids": torch.tensor([ids])}


def _video_patches(processor, frames):
    """transformers' video processor needs torchvision, so its image processor does each frame."""
    found = processor(frames + frames[-1:] * (len(frames) % 2), return_tensors="pt")
    count, (_, rows, columns) = len(found.image_grid_thw), found.image_grid_thw[0].tolist()
    single = found.pixel_values.view(count // 2, 2, rows * columns, 3, 2, 14 * 14)[..., 0, :]
    return single.permute(0, 2, 3, 1, 4).reshape(-1, 1176), torch.tensor(
        [[count // 2, rows, columns]]
    )


def assert_sees_as_reference(engine, folder, prompts, max_tokens=5):
    """All in one batch: each new token's logits, against transformers on that prompt alone."""
    reference = Reference(folder)
    answers, logits = generated_logits(engine, list(map(Illustrator(folder), prompts)), max_tokens)
    for parts, answer, got in zip(prompts, answers, logits, strict=True):
        want = reference.logits([*parts, answer.tokens[:-1]])[-max_tokens:]
        torch.testing.assert_close(got, want, atol=2e-4, rtol=0)
        assert answer.tokens == want[:, :PLAIN_IDS].argmax(dim=1).tolist()
    return answers
