"""Turn image files into the tensors that a model takes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from convolt.errors import InputError
from convolt.inference import NodeArg

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_PADDING = 114 / 255  # the grey that YOLO is trained with
_DTYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}
_RESAMPLING = Image.Resampling.BILINEAR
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
    is_letterboxed: bool = False
    is_bgr: bool = False

    @staticmethod
    def derive(
        port: NodeArg,
        size: tuple[int, int] | None = None,
        mean: tuple[float, ...] | None = None,
        std: tuple[float, ...] | None = None,
        *,
        is_letterboxed: bool = False,
        is_bgr: bool = False,
        is_plain: bool = False,
    ) -> Preparation:
        """Fill in what is not given from the input's declared shape, and ImageNet's statistics.

        A plain model takes pixels in 0..1 instead.
        """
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
        order = -1 if is_bgr else 1
        mean, std = (
            _per_channel("mean", mean, (0,) * 3 if is_plain else IMAGENET_MEAN[::order], channels),
            _per_channel("std", std, (1,) * 3 if is_plain else IMAGENET_STD[::order], channels),
        )
        if 0 in std:
            raise InputError("std must not be 0")
        batch = tuple(count or 1 for count in leading)
        sides = size or (height, width)
        return Preparation(
            channels, is_channels_last, batch, *sides, mean, std, dtype, is_letterboxed, is_bgr
        )

    def __str__(self) -> str:
        if self.height and self.width:
            size = f"size {self.height}x{self.width} (height x width)"
        elif self.height or self.width:
            size = f"height {self.height}" if self.height else f"width {self.width}"
            size += f" and each image's own {'width' if self.height else 'height'}"
        else:
            size = "each image's own size"
        size += ", letterboxed" if self.is_letterboxed else ""
        colours = _MODES[self.channels].replace("RGB", "BGR" if self.is_bgr else "RGB")
        layout = f"{colours}, channels {'last' if self.is_channels_last else 'first'}"
        mean, std = (
            ", ".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std)
        )
        values = "raw uint8" if self.dtype == "uint8" else f"pixels in 0..1, mean {mean}, std {std}"
        repeats = f", repeated over {list(self.leading)}" if max(self.leading) > 1 else ""
        return f"{size}, {layout}, {values}{repeats}"

    def tensor(self, path: Path) -> NDArray[Any]:
        """Read an image upright, bring it to size, and normalise it."""
        return self.framed(path).tensor

    def framed(self, path: Path) -> Framed:
        """Return that tensor, and where in it the image lies."""
        image, white = self._read(path)
        sides = np.array([self.width or image.width, self.height or image.height])
        size = sides
        if self.is_letterboxed:
            size = np.rint(min(sides / image.size) * np.array(image.size)).astype(int).clip(1)
        left, top = start = (sides - size) // 2
        right, bottom = sides - size - start
        pixels = self.swapped(self._pixels(image.resize(size.tolist(), _RESAMPLING), white))
        pixels = np.pad(pixels, [(top, bottom), (left, right), (0, 0)], constant_values=_PADDING)
        if white is not None:
            image = Image.fromarray(np.rint(np.asarray(image) * (255 / white)).astype(np.uint8))
        return Framed(self._normalised(pixels), image, self, sides, start, size)

    def swapped(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Convert [height, width, channels] from RGB to the model's order, or back."""
        channels = pixels.shape[2]
        return pixels[..., [2, 1, 0, 3][:channels]] if self.is_bgr and channels >= 3 else pixels

    def denormalised(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return pixels in 0..1 for [height, width, channels] that are scaled as the input is."""
        if self.dtype == "uint8":
            return np.asarray(values / 255)
        is_alike = values.shape[2] == self.channels
        mean, std = (x if is_alike else np.mean(x) for x in (self.mean, self.std))
        return np.asarray(values * np.asarray(std) + np.asarray(mean))

    def _normalised(self, pixels: NDArray[Any]) -> NDArray[Any]:
        if self.dtype == "uint8":
            pixels = np.rint(pixels * 255)
        else:
            pixels = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        repeated = np.broadcast_to(pixels, (*self.leading, *pixels.shape))
        return np.ascontiguousarray(
            repeated if self.is_channels_last else np.moveaxis(repeated, -1, 1), self.dtype
        )

    def _read(self, path: Path) -> tuple[Image.Image, int | None]:
        """Return an upright image, and its level of white if it has more than 8 bits."""
        try:
            with Image.open(path) as file:
                white = _deep_white(file)
                image = self._converted(_upright(file, path), is_deep=white is not None)
                _warn_of_later_frames(file, path)
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise InputError(
                f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}"
            ) from error
        return image, white

    def _pixels(self, image: Image.Image, white: int | None) -> NDArray[np.float32]:
        """Return [height, width, channels] in 0..1."""
        pixels = np.atleast_3d(np.asarray(image, np.float32))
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


class Framed(NamedTuple):
    """An image as a model takes it. Positions and sizes are across, then down."""

    tensor: NDArray[Any]
    original: Image.Image
    preparation: Preparation
    sides: NDArray[np.int64]
    start: NDArray[np.int64]
    size: NDArray[np.int64]
    """The tensor has those sides, and from that start the image takes this much of it."""

    def in_original(self, corners: NDArray[Any]) -> NDArray[Any]:
        """Move rows of left, top, right and bottom from the tensor's pixels to the image's."""
        shares = ((corners.reshape(-1, 2) - self.start) / self.size).clip(0, 1)
        return np.reshape(shares * self.original.size, (-1, 4))

    def without_padding(self, maps: NDArray[Any]) -> NDArray[Any]:
        """Return the part of [height, width, channels], at any scale, that shows the image."""
        edges = np.array([self.start, self.start + self.size]) * maps.shape[1::-1] / self.sides
        (left, top), (right, bottom) = np.floor(edges[0]), np.ceil(edges[1])
        return maps[int(top) : int(bottom), int(left) : int(right)]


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
