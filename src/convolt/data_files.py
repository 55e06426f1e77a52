"""The rule for where a model's files of external data may be.

The rule is ONNX Runtime's. A location is relative to the model's folder. With links followed, it
must lie in that folder or, if the model is a link itself, in the folder of its target. Hugging
Face's cache has both files as links into one folder of blobs.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
"""The entry of a session's configuration that names the folder."""


def folders_of(model: Path) -> list[Path]:
    """Return the folders that may hold a model's data. Locations start from the first."""
    return [model.parent, model.resolve().parent]


def data_folders(source: str | os.PathLike[str] | bytes, given: str | None) -> list[Path]:
    """Return those for a model's path or bytes. A folder that is given is the only one."""
    if given:
        return [Path(given)]
    return [] if isinstance(source, bytes) else folders_of(Path(source))


def confined(location: str, folders: Sequence[Path]) -> Path:
    if not folders:
        raise ValueError(
            f"the model must be loaded by path, or the session entry {FOLDER_ENTRY!r} be set"
        )
    if not location or Path(location).anchor:
        raise ValueError("the location must be a relative path")
    path = _real(folders[0] / location)
    if not any(path.is_relative_to(_real(folder)) for folder in folders):
        raise ValueError(f"that leads to {path}, outside the folder {_real(folders[0])}")
    return path


def _real(path: Path) -> Path:
    # Unless it is strict, a loop of links leaves the rest of a path unresolved.
    return Path(os.path.realpath(path, strict=True))
