"""An image as a viewer shows it: upright, in 8 bits, and on white where it is transparent."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.runtime.readers.request import library

FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
Stored = Path | bytes

_WHITES = (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_DIMMEST = 1 / 32
"""Images that all stay below this share of white have another scale."""
_BITS, _SAMPLE_FORMAT, _UNSIGNED = 258, 339, 1  # of TIFF's tags


class Pixels:
    """Converts images to 8 bits. For those of 32 bits, the brightest decides what white is."""

    def __init__(self) -> None:
        self._highest: dict[str, float] = {}
        """The highest value so far, among the integer images and among the float ones."""

    def note(self, stored: Stored) -> None:
        if (deep := _decoded(stored)[1]) is None:
            return
        if not np.isfinite(deep).all() or deep.min() < 0:
            raise Error("it has values that are below zero, or no numbers. Save it with 8 bits.")
        kind = _kind(deep)
        self._highest[kind] = max(self._highest.get(kind, 0), deep.max().item())

    def whites(self) -> dict[str, int]:
        """The value that stands for white, for each kind of 32-bit image that was noted."""
        found = {}
        for kind, highest in self._highest.items():
            white = next((white for white in _WHITES if white >= highest), None)
            if white is None or 0 < highest < white * _DIMMEST:
                raise Error(
                    f"its images of {kind} go up to {highest:g}, so it is unclear which value is "
                    "white. Save them with 8 or 16 bits, or as floats from 0 to 1."
                )
            found[kind] = white
        return found

    def shown(self, stored: Stored) -> Any:
        pillow, (image, deep) = library("PIL.Image"), _decoded(stored)
        if deep is not None:
            white, values = self.whites()[_kind(deep)], deep.astype(np.float64)
            levels = np.rint(values * 255) if white == 1 else values * 256 // (white + 1)
            image = pillow.fromarray(levels.astype(np.uint8))
        elif image.mode.startswith("I"):  # a conversion would clip it
            image = pillow.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            ground = pillow.new("RGBA", image.size, "white")
            image = pillow.alpha_composite(ground, image.convert("RGBA"))
        return image.convert("RGB")


def _decoded(stored: Stored) -> tuple[Any, NDArray[Any] | None]:
    """The image, and its values if they have 32 bits."""
    pillow = library("PIL.Image")
    source = io.BytesIO(stored) if isinstance(stored, bytes) else stored
    try:
        file = pillow.open(source, formats=FORMATS)
    except pillow.UnidentifiedImageError:
        raise Error("it is damaged, or no image that Pillow reads. Save it as PNG.") from None
    with file:
        tags = dict(getattr(file, "tag_v2", {}))
        image = library("PIL.ImageOps").exif_transpose(file)
    if image.mode != "F" and tags.get(_BITS) != (32,):
        return image, None
    is_unsigned = image.mode == "I" and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,)) == (_UNSIGNED,)
    return image, np.asarray(image).view(np.uint32) if is_unsigned else np.asarray(image)


def _kind(values: NDArray[Any]) -> str:
    return "32-bit floats" if values.dtype.kind == "f" else "32-bit integers"
