"""Turn image files into the tensors that a model takes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from convolt.errors import InputError
from convolt.inference import NodeArg

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preparation:
    """How an image becomes one input of a model."""

    channels: int
    is_channels_last: bool
    leading: tuple[int, ...]
    """The batch and, for video, the frames, over which the image is repeated."""
    height: int | None
    width: int | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: str

    @staticmethod
    def derive(
        port: NodeArg,
        size: tuple[int, int] | None = None,
        mean: tuple[float, ...] | None = None,
        std: tuple[float, ...] | None = None,
    ) -> Preparation:
        """Fill in what is not given from the input's declared shape, and ImageNet's statistics."""
        fixed = [dimension if isinstance(dimension, int) else None for dimension in port.shape]
        if len(fixed) not in (4, 5) or port.type not in _DTYPES:
            raise InputError(
                f"input {port.name!r} is {port.type} {port.shape}, not an image; give a .npy file"
            )
        is_channels_last = fixed[1] not in _MODES and fixed[-1] in _MODES
        channels = fixed.pop(-1 if is_channels_last else 1) or 3
        if channels not in _MODES:
            raise InputError(
                f"input {port.name!r} takes {channels} channels, which no "
                "image has; give a .npy file"
            )
        *leading, height, width = fixed
        if size is not None and (height or size[0], width or size[1]) != size:
            raise InputError(
                f"the size {size[0]}x{size[1]} does not fit input "
                f"{port.name!r} of shape {port.shape}"
            )
        dtype = _DTYPES[port.type]
        if dtype == "uint8" and (mean or std):
            raise InputError(
                f"input {port.name!r} takes raw uint8 pixels, so a mean or std cannot apply"
            )
        mean, std = (
            _per_channel("mean", mean, IMAGENET_MEAN, channels),
            _per_channel("std", std, IMAGENET_STD, channels),
        )
        if 0 in std:
            raise InputError("std must not be 0")
        batch = tuple(count or 1 for count in leading)
        return Preparation(
            channels, is_channels_last, batch, *(size or (height, width)), mean, std, dtype
        )

    def __str__(self) -> str:
        size = f"{self.height or 'own'}x{self.width or 'own'} (height x width)"
        layout = f"{_MODES[self.channels]}, channels {'last' if self.is_channels_last else 'first'}"
        mean, std = (
            ", ".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std)
        )
        values = "raw uint8" if self.dtype == "uint8" else f"pixels in 0..1, mean {mean}, std {std}"
        repeats = f", repeated over {list(self.leading)}" if max(self.leading) > 1 else ""
        return f"size {size}, {layout}, {values}{repeats}"

    def tensor(self, path: Path) -> NDArray[Any]:
        """Read an image upright, stretch it to size, and normalise it."""
        pixels: NDArray[Any] = self._pixels(path)
        if self.dtype == "uint8":
            pixels = np.rint(pixels * 255)
        else:
            pixels = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        repeated = np.broadcast_to(pixels, (*self.leading, *pixels.shape))
        return np.ascontiguousarray(
            repeated if self.is_channels_last else np.moveaxis(repeated, -1, 1), self.dtype
        )

    def _pixels(self, path: Path) -> NDArray[np.float32]:
        """Return [height, width, channels] in 0..1."""
        try:
            with Image.open(path) as file:
                white = _deep_white(file)
                image = self._converted(_upright(file, path), is_deep=white is not None)
                _warn_of_later_frames(file, path)
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise InputError(
                f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}"
            ) from error
        size = self.width or image.width, self.height or image.height
        pixels = np.atleast_3d(
            np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)
        )
        if white is None:
            return pixels / np.float32(255)
        grey = pixels / np.float32(white)
        return np.dstack([grey, grey, grey, np.ones_like(grey)][: self.channels])

    def _converted(self, image: Image.Image, *, is_deep: bool) -> Image.Image:
        if is_deep:  # Pillow's conversions would clip these at 255
            levels = np.asarray(image, np.float32)
            is_clear = levels == image.info.get("transparency", -1)
            return Image.fromarray(np.where(is_clear, np.float32(65535), levels))
        if image.mode in ("I", "F"):
            raise ValueError("the range of signed or 32-bit pixels is unknown; give a .npy file")
        if image.has_transparency_data and self.channels < 4:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert(_MODES[self.channels])


def _deep_white(file: Image.Image) -> int | None:
    """Return the level of white in a grey image of 9 to 16 bits."""
    if file.mode.startswith("I;16"):
        bits: int = getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])[0]
        return (1 << bits) - 1
    # Pillow stretches a deep PGM to 16 bits, but keeps it in 32.
    return 65535 if (file.format, file.mode) == ("PPM", "I") else None


def _upright(file: Image.Image, path: Path) -> Image.Image:
    """ImageOps.exif_transpose would also write the other tags back, and fail on damaged ones."""
    file.load()
    try:
        turn = _TURNS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the parser raises whatever the damage leads to
        warnings.warn(f"{path} has damaged EXIF data, so it is used as it is stored", stacklevel=1)
        turn = None
    return file if turn is None else file.transpose(turn)


def _warn_of_later_frames(file: Image.Image, path: Path) -> None:
    try:
        count = getattr(file, "n_frames", 1)
    except Exception:  # a later one is damaged
        count = "several"
    if count != 1 and file.format != "PSD":  # whose frames are the layers of its one picture
        warnings.warn(f"{path} has {count} pages or frames; only the first is used", stacklevel=1)


def _per_channel(
    name: str, given: tuple[float, ...] | None, usual: tuple[float, ...], channels: int
) -> tuple[float, ...]:
    if given is None:
        average = round(sum(usual) / 3, 3)
        return (average,) if channels == 1 else (*usual, average)[:channels]
    if len(given) not in (1, channels) or not np.isfinite(given).all():
        raise InputError(f"{name} must be 1 or {channels} finite numbers, got {list(given)}")
    return given
