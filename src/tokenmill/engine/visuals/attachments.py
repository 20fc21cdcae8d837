"""The many ways to attach an image or a video to a prompt, reduced to one. Nothing is opened."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.config.declare import brief, unknown_key
from tokenmill.config.image_fields import find_image_field
from tokenmill.engine.visuals.frames import Frame, named
from tokenmill.errors import RequestError
from tokenmill.media.recipes.base import Modality, Recipe, value_of
from tokenmill.media.recipes.qwen import FRAME_RATE
from tokenmill.text.messages import Message

_PART_TYPES: dict[str, Modality] = {
    "image": "image",
    "image_url": "image",
    "image_pil": "image",
    "video": "video",
    "video_url": "video",
}
_OWN_SIZES = ("min_pixels", "max_pixels")  # which Qwen's examples write into a part
_DETAILS = ("auto", "low", "high", "original")
_FRAMES_URL = "data:video/jpeg;base64,"


@dataclass(frozen=True)
class Attachment:
    modality: Modality
    name: str  # for errors
    frames: list[Frame]
    recipe: Recipe
    fps: float | None = None


def frames_of(attachments: Iterable[Attachment]) -> list[Frame]:
    return [frame for attachment in attachments for frame in attachment.frames]


class Collector:
    """Gathers one request's attachments, and refuses those beyond the limits."""

    def __init__(
        self, recipe: Recipe | None, options: Any, limits: Mapping[str, int], max_frames: int
    ) -> None:
        self.attachments: list[Attachment] = []
        self._recipe = recipe and recipe.for_request(options)
        self._limits = limits
        self._max_frames = max_frames
        self._counts: Counter[str] = Counter()

    def take_data(self, data: object) -> None:
        """From a prompt's `multi_modal_data`."""
        if not isinstance(data, Mapping):
            raise RequestError("multi_modal_data must be a mapping, such as {'image': image}")
        for key in data:
            if key not in ("image", "video"):
                raise RequestError(unknown_key("multi_modal_data key", key, ("image", "video")))
        for index, image in enumerate(_images_in(data.get("image"))):
            self._take("image", f"image {index}", image, {})
        for index, video in enumerate(_videos_in(data.get("video"))):
            self._take("video", f"video {index}", video, {})

    def take_parts(self, messages: Any) -> Any:
        """Returns the conversation with only the type left of each visual part.

        Whatever else is wrong with it is left for the template's side to find.
        """
        if not isinstance(messages, list | tuple):
            return messages
        return [self._without_sources(message, index) for index, message in enumerate(messages)]

    def _without_sources(self, message: Message, index: int) -> Message:
        if not isinstance(message, Mapping):
            return message
        if stray := find_image_field(message):
            raise RequestError(
                f"message {index} has the field {stray!r}, but images go in its content, as in "
                '[{"type": "image_url", "image_url": {"url": ...}}]'
            )
        content = message.get("content")
        if not isinstance(content, list | tuple):
            return message
        parts, before = [], self._counts.copy()
        for part in content:
            if (kind := _type_of(part)) is None:
                parts.append(part)
                continue
            modality = _PART_TYPES[kind]
            name = f"{modality} {self._counts[modality] - before[modality]} of message {index}"
            self._take(modality, name, *_read_part(part, kind))
            parts.append({"type": modality})
        return {**message, "content": parts}

    def _take(self, modality: Modality, name: str, given: Any, fields: Mapping[str, Any]) -> None:
        if modality == "video" and _has_metadata(given):
            given, metadata = given
            fields = {**fields, **_checked_metadata(metadata, name)}
        with named(name):
            recipe = _adjusted(self._admit(modality), fields)
            if given is None:
                raise RequestError(
                    f'it has no source, as in {{"type": "{modality}_url", '
                    f'"{modality}_url": {{"url": ...}}}}'
                )
            if modality == "image":
                frames, fps = [Frame(given, name)], None
            else:
                sources = enumerate(self._frames_of(given))
                frames = [Frame(each, f"frame {index} of {name}") for index, each in sources]
                fps = value_of(fields, "sample_fps", FRAME_RATE, None)  # as qwen-vl-utils has it
                fps = value_of(fields, "fps", FRAME_RATE, fps)
        self.attachments.append(Attachment(modality, name, frames, recipe, fps))

    def _admit(self, modality: Modality) -> Recipe:
        limit, recipe = self._limits[modality], self._recipe
        if limit and recipe is None:
            raise RequestError("this model takes only text")
        if recipe is not None and modality not in recipe.placeholders:
            raise RequestError(f"this model takes no {modality}s")
        self._counts[modality] += 1
        if recipe is None or self._counts[modality] > limit:
            most = f"at most {limit} {modality}" + "s" * (limit != 1) + " (limit_mm_per_prompt)"
            none = f"no {modality}s (limit_mm_per_prompt or language_model_only)"
            raise RequestError(f"a request may have {most if limit else none}")
        return recipe

    def _frames_of(self, video: Any) -> Sequence[Any]:
        if isinstance(video, str) and video[: len(_FRAMES_URL)].lower() == _FRAMES_URL:
            self._check_frames(video.count(",", len(_FRAMES_URL)) + 1)
            return ["data:image/jpeg;base64," + each for each in video.split(",")[1:]]
        if not _is_several(video):
            raise RequestError(
                "a video is a list of frames, an array [frames, height, width, 3] or "
                f"{_FRAMES_URL}FRAME,FRAME,...; video files are not decoded"
            )
        self._check_frames(len(video))
        return list(video)

    def _check_frames(self, count: int) -> None:
        if not 1 <= count <= self._max_frames:
            raise RequestError(
                f"it has {count} frames, but a video takes 1 to {self._max_frames} "
                "(max_video_frames)"
            )


def _type_of(part: object) -> str | None:
    """None unless it is a visual part. vLLM lets its one key stand for the type."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type") or next((key for key in _PART_TYPES if part.get(key) is not None), None)
    return kind if isinstance(kind, str) and kind in _PART_TYPES else None


def _read_part(part: Mapping[str, Any], kind: str) -> tuple[Any, Mapping[str, Any]]:
    """Its source, and the fields that may say how to treat it."""
    given = (part.get(key) for key in (kind, "url", "path"))
    source = next((each for each in given if each is not None), None)
    if isinstance(source, Mapping):
        return source.get("url"), {**part, **source}
    return source, part


def _adjusted(recipe: Recipe, fields: Mapping[str, Any]) -> Recipe:
    if sizes := {key: fields[key] for key in _OWN_SIZES if fields.get(key) is not None}:
        recipe = recipe.for_request(sizes)
    if fields.get("resized_height") or fields.get("resized_width"):
        raise RequestError("resized_height and resized_width are not read: resize it beforehand")
    detail = fields.get("detail") or "auto"
    if detail not in _DETAILS:
        raise RequestError(
            f"detail must be 'auto', 'low', 'high' or 'original', not {brief(detail)}"
        )
    return recipe.in_low_detail() if detail == "low" else recipe


def _is_several(given: object) -> bool:
    """Whether it is a row of images rather than one."""
    return isinstance(given, list | tuple) or getattr(given, "ndim", 0) >= 4


def _images_in(given: Any) -> Sequence[Any]:
    if given is None:
        return []
    return given if _is_several(given) else [given]


def _videos_in(given: Any) -> Sequence[Any]:
    if given is None or (isinstance(given, list) and not given):
        return []
    if _has_metadata(given) or not _is_several(given) or not len(given):
        return [given]
    first = given[0]
    is_video = _is_several(first) or (isinstance(first, str) and first.startswith("data:video/"))
    return given if is_video else [given]


def _has_metadata(video: object) -> bool:
    return isinstance(video, list | tuple) and len(video) == 2 and isinstance(video[1], Mapping)


def _checked_metadata(metadata: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Other keys describe a file that the frames were picked from, and so change what fps means."""
    if unknown := [key for key in metadata if key != "fps"]:
        raise RequestError(
            f"{name}: its metadata takes only 'fps', the rate of the frames as they are given, "
            f"not {brief(unknown[0])}"
        )
    return metadata
