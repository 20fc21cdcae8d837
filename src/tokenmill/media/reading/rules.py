"""What may be read, from where, and how much of it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenmill.config.files import expand_home
from tokenmill.config.settings import Settings
from tokenmill.errors import RequestError, SettingsError

_LONGEST_SIDE = 65_535  # JPEG's; resizing takes some 50 bytes for each pixel along a side


@dataclass(frozen=True, kw_only=True)
class MediaRules:
    max_pixels: int
    max_bytes: int
    max_frames: int
    fetch_timeout: float
    folder: Path | None  # with its links resolved
    domains: tuple[str, ...]
    allow_private: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        given = settings.allowed_local_media_path
        return cls(
            max_pixels=settings.max_image_pixels,
            max_bytes=settings.max_image_bytes,
            max_frames=settings.max_video_frames,
            fetch_timeout=settings.media_fetch_timeout,
            folder=None if given is None else _resolve_folder(given),
            domains=settings.allowed_media_domains,
            allow_private=settings.allow_private_media_urls,
        )

    def check_bytes(self, count: int) -> None:
        if count > self.max_bytes:
            raise RequestError(f"the file has more than {self.max_bytes:,} bytes (max_image_bytes)")

    def check_pixels(self, width: int, height: int) -> None:
        if width < 1 or height < 1:
            raise RequestError(f"the image is empty: it has {width}x{height} pixels")
        if width * height > self.max_pixels:
            raise RequestError(
                f"{width}x{height} is more than {self.max_pixels:,} pixels (max_image_pixels)"
            )
        if max(width, height) > _LONGEST_SIDE:
            raise RequestError(f"{width}x{height} has a side of more than {_LONGEST_SIDE:,} pixels")

    def allows_host(self, host: str) -> bool:
        return not self.domains or any(
            host.endswith(domain[1:]) if domain.startswith("*.") else host == domain
            for domain in self.domains
        )


def _resolve_folder(given: str) -> Path:
    try:
        folder = Path(os.path.realpath(expand_home(given)))
        if folder.is_dir():
            return folder
    except (OSError, ValueError) as error:
        raise SettingsError(f"allowed_local_media_path {given!r} is unusable: {error}") from None
    raise SettingsError(f"allowed_local_media_path {given!r} is not a folder")
