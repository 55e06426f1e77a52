"""Write files so that a failure leaves the old contents, or none."""

from __future__ import annotations

import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

DRAFTS = f".{'[0-9a-f]' * 32}.part"
"""Matches the files of `writing` that are not yet complete."""


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Give a file that takes the place of path once it is complete."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def save_arrays(arrays: Mapping[str, Any], path: Path) -> None:
    """Write a .npz file. np.savez takes names as keywords, so it cannot store one like "file"."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
