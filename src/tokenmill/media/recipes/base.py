"""How a family of models wants an image: at what size, in which pieces, and as which tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from PIL.Image import Image, Resampling, frombuffer

from tokenmill.config.declare import Option, unknown_key
from tokenmill.config.kinds import Kind
from tokenmill.errors import RequestError

Modality = Literal["image", "video"]
Encode = Callable[[str], list[int]]  # a tokenizer that adds no special tokens
Size = tuple[int, int]  # width and height

LOW_DETAIL_SIDE = 512


class Visual(NamedTuple):
    """An image or a video, as far as its header tells."""

    modality: Modality
    width: int  # once it is upright
    height: int
    frames: int = 1
    fps: float | None = None


@dataclass(frozen=True)
class Layout:
    """What a visual becomes in a prompt."""

    token_ids: list[int]  # in place of its placeholder
    spans: list[range]  # of each picture, in those
    # From the frames, in RGB, to each picture's pixels. This is the slow part.
    cut: Callable[[Iterable[Image]], Iterator[np.ndarray]]
    positions: np.ndarray | None = None  # [3, tokens], from 0, if RoPE has three axes


@dataclass(frozen=True)
class Recipe(ABC):
    """Plain data, which can go to another process. Every fault is a RequestError."""

    OPTIONS: ClassVar[tuple[str, ...]]  # of mm_processor_kwargs; the first best shrinks an image
    SIZE_KEYS: ClassVar[tuple[str, ...]] = ()  # of the option `size`
    HAS_AXES: ClassVar[bool] = False  # whether layouts have positions

    placeholders: Mapping[str, int]  # the token that stands for each modality that the model takes
    gain: Sequence[float]  # by channel: the tower wants pixels * gain + bias
    bias: Sequence[float]
    resample: int

    @abstractmethod
    def lay_out(self, visual: Visual, encode: Encode | None) -> Layout:
        """Quick, and from sizes alone. `encode` is None without a tokenizer."""

    @abstractmethod
    def mention(self, modality: Modality) -> list[int]:
        """The placeholder with what belongs around it, for a prompt that lacks it."""

    @abstractmethod
    def in_low_detail(self) -> Self:
        """For OpenAI's `detail: low`."""

    @property
    def frames_together(self) -> int:
        """Of a video, in each picture."""
        return 1

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """Of one picture."""

    @property
    def most_pictures(self) -> float:
        """Of one image."""
        return 1

    @abstractmethod
    def blank(self, tokens: int) -> tuple[tuple[int, ...], int]:
        """For warming up: the shape of a picture of about so many tokens, and how many it has."""

    @abstractmethod
    def sized_by(self, values: Mapping[str, Any]) -> Self:
        """With those of `OPTIONS` that are among the values."""

    def with_options(self, options: Mapping[str, Any] | None) -> Self:
        """With the engine's `mm_processor_kwargs`."""
        if options is None:
            return self
        if not isinstance(options, Mapping):
            raise RequestError("mm_processor_kwargs must be a mapping")
        _check_keys(options, "mm_processor_kwargs", self.OPTIONS)
        if isinstance(size := options.get("size"), Mapping):
            _check_keys(size, "size", self.SIZE_KEYS)
        return self.sized_by(options)

    def for_request(self, options: Mapping[str, Any] | None) -> Self:
        """With a request's own, which must fit the memory and the work that were planned for."""
        changed = self.with_options(options)
        asked, allowed = (each.most_tokens * each.most_pictures for each in (changed, self))
        if asked > allowed:
            raise RequestError(
                f"mm_processor_kwargs asks for images of up to {asked} tokens, but "
                f"the engine was started for {allowed}: raise its own mm_processor_kwargs"
            )
        return changed


def _check_keys(given: Iterable[str], name: str, known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            unknown = unknown_key(f"{name} key", key, known)
            raise RequestError(f"{unknown} (this model takes {', '.join(known)})")


def stacked(frames: Sequence[Image]) -> np.ndarray:
    """RGB images of one size -> [frames, height, width, 3].

    `np.asarray` would hold the interpreter throughout, while the engine has kernels to launch.
    """
    width, height = size = frames[0].size
    pixels = np.empty((len(frames), height, width, 3), np.uint8)
    padded = np.empty((height, width, 4), np.uint8)  # as Pillow keeps them
    canvas = frombuffer("RGBX", size, padded, "raw", "RGBX", 0, 1)
    for frame, out in zip(frames, pixels, strict=True):
        assert (frame.mode, frame.size) == ("RGB", size)
        canvas.im.paste(frame.im, (0, 0, *size))  # the image's own `paste` would write to a copy
        for channel in range(3):
            out[..., channel] = padded[..., channel]
    return pixels


def value_of(values: Mapping[str, Any], path: str, kind: Kind, default: Any) -> Any:
    """By a path such as `size.longest_edge`."""
    outer, _, name = path.rpartition(".")
    if outer and not isinstance(values := values.get(outer) or {}, Mapping):
        raise RequestError(f"{outer} must be a mapping with the key {name!r}")
    return Option(kind, default, "", "", ()).read(path, values.get(name), RequestError)


def pixel_values(
    values: Mapping[str, Any], mean: Sequence[float], deviation: Sequence[float], resample: int
) -> dict[str, Any]:
    """The fields that all recipes read alike from an image processor's config, given defaults."""
    factor = values.get("rescale_factor", 1 / 255) if values.get("do_rescale", True) else 1
    means, deviations = np.zeros(3), np.ones(3)
    if values.get("do_normalize", True):
        means[:], deviations[:] = values.get("image_mean", mean), values.get("image_std", deviation)
    if not (np.isfinite(means).all() and (deviations > 0).all()):
        raise RequestError("image_mean must be finite, and image_std positive")
    return {
        "gain": (factor / deviations).tolist(),
        "bias": (-means / deviations).tolist(),
        "resample": int(Resampling(values.get("resample", resample))),
    }
