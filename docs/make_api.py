"""Write api.md from the signatures and docstrings. A test checks that it is current."""

from __future__ import annotations

import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import convolt.gpu

PAGE = Path(__file__).with_name("api.md")

# With its public names, where a module has no `__all__` or exports more for convolt's own use.
MODULES = {
    "convolt": None,
    "convolt.accuracy": ["compare"],
    "convolt.geometry": ["conv_shape"],
    "convolt.torch": None,
    "convolt.dynamo": None,
    "convolt.gpu": ["check_available", *convolt.gpu.__all__],
    "convolt.compat.paddle": None,
    "convolt.compat.mxnet": None,
    "convolt.ray": None,
    "convolt.testing": None,
}

_HEAD = """# API reference

`make docs` writes this page from the docstrings. The package has type annotations, which are left
out here."""


def reference() -> str:
    parts = [_HEAD]
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        parts += [f"## {path}", _described(module)]
        for name in names or getattr(module, "__all__", None) or _defined_in(module):
            if callable(thing := getattr(module, name)):
                parts += [f"### {name}", *_entry(name, thing)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _defined_in(module: Any) -> list[str]:
    return [
        name
        for name, thing in vars(module).items()
        if not name.startswith("_") and getattr(thing, "__module__", None) == module.__name__
    ]


def _entry(name: str, thing: Any) -> Iterator[str]:
    if isinstance(thing, enum.EnumType):
        yield "One of " + ", ".join(f"`{member}`" for member in thing.__members__) + "."
    elif inspect.isclass(thing) and issubclass(thing, BaseException):
        yield "Derives from " + ", ".join(f"`{base.__name__}`" for base in thing.__bases__) + "."
    else:
        yield f"```text\n{textwrap.fill(_call(name, thing), 100, subsequent_indent='    ')}\n```"
    yield _described(thing)
    if inspect.isclass(thing):
        yield "\n".join(_members(thing))


def _members(kind: type) -> Iterator[str]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("convolt")]
    for name in dict.fromkeys(name for base in own for name in vars(base)):
        member = getattr(kind, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and (is_method or isinstance(member, property)):
            head, text = _call(name, member) if is_method else name, _described(member).split()
            yield f"- `{head}`" + (f": {' '.join(text)}" if text else "")


def _call(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{inspect.Signature(parameters)}"
    text = re.sub(r"<function .*? at 0x\w+>|<factory>", "...", text)
    return re.sub(r"<([\w.]+): \d+>", r"\1", text)  # a member of an enumeration


def _described(thing: Any) -> str:
    """Leave out what `dataclass`, `NamedTuple` and `Enum` make up."""
    text = inspect.cleandoc(thing.__doc__ or "")
    is_made_up = text.startswith((f"{getattr(thing, '__name__', '')}(", "An enumeration"))
    return "" if is_made_up else text


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
