"""The names of a model's classes."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from pathlib import Path

from convolt.errors import InputError

_METADATA_KEYS = ("labels", "names", "class_names", "id2label")


def read_labels(path: Path) -> list[str]:
    """Read one name per line, a JSON list, or a mapping from class numbers to names."""
    try:
        return _parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def stored_labels(metadata: Mapping[str, str]) -> list[str]:
    return next((_parse(metadata[key]) for key in _METADATA_KEYS if key in metadata), [])


def _parse(text: str) -> list[str]:
    # Ultralytics stores a Python dictionary.
    for parse in (json.loads, ast.literal_eval):
        try:
            names = parse(text.strip())
            if isinstance(names, dict):
                by_number = {int(number): name for number, name in names.items()}
                names = [by_number[number] for number in range(len(by_number))]
        except (ValueError, SyntaxError, KeyError, TypeError, RecursionError):
            continue
        if isinstance(names, list):
            return [str(name[-1] if isinstance(name, list) and name else name) for name in names]
    return [line.strip() for line in text.splitlines() if line.strip()]
