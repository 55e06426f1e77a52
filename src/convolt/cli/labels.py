"""The names of a model's classes."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from pathlib import Path

from convolt.cli.terminal import notice
from convolt.errors import InputError

_METADATA_KEYS = ("labels", "names", "class_names", "id2label")
_MOST_CLASSES = 10**6
# A line of names may start with a bracket too, as "[PAD]" does.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["\[{]|\[[-\d\s,.]+\]\s*$)')
_PYTHON_START = re.compile(r"\s*(\{\s*['\d]|\[\s*')")  # Ultralytics stores a dictionary


def read_labels(path: Path) -> list[str]:
    """Read one name per line, a list, a mapping from class numbers, or a `config.json`."""
    try:
        return _parse(path.read_text(encoding="utf-8-sig"), is_json=path.suffix.lower() == ".json")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise InputError(f"cannot read labels from {path}: {error}") from error


def stored_labels(metadata: Mapping[str, str]) -> list[str]:
    for key in filter(metadata.__contains__, _METADATA_KEYS):
        try:
            return _parse(metadata[key], is_json=False)
        except ValueError as error:
            notice(f"warning: cannot read labels from the metadata {key!r}: {error}")
    return []


def _parse(text: str, *, is_json: bool) -> list[str]:
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save it as UTF-8")
    names: object
    try:
        if _PYTHON_START.match(text):
            names = ast.literal_eval(text)
        elif is_json or _JSON_START.match(text):
            names = json.loads(text)
        else:
            names = [line.strip() for line in text.splitlines() if line.strip()]
    except (json.JSONDecodeError, SyntaxError) as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from error
    except (TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is no list or mapping of names") from error
    if isinstance(names, dict):
        names = names.get("id2label", names.get("label_names", names))  # transformers', or timm's
    if isinstance(names, dict):
        names = _in_order(names)
    if not isinstance(names, list) or not names:
        raise ValueError("it holds no names")
    return [_name(number, entry) for number, entry in enumerate(names)]


def _name(number: int, entry: object) -> str:
    """Of a list, as of a WordNet code and its name, the last counts."""
    name = entry[-1] if isinstance(entry, list) and entry else entry
    if not isinstance(name, str | int | float):
        raise ValueError(f"class {number} has {json.dumps(name, default=str):.40} for a name")
    return " ".join(str(name).split())


def _in_order(names: Mapping[object, object]) -> list[object]:
    """A class that is left out gets no name."""
    for key in names:
        if not (str(key).strip().isdecimal() and int(str(key)) < _MOST_CLASSES):
            raise ValueError(f"{key!r} is no class number, and there is no 'id2label'")
    by_number = {int(str(key)): name for key, name in names.items()}
    return [by_number.get(number, "") for number in range(max(by_number, default=-1) + 1)]
