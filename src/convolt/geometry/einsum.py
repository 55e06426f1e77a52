"""What an Einsum's equation says about the axes of its operands."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from convolt.errors import ShapeError

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class Equation(NamedTuple):
    """A letter for every axis of each operand and of the result. An axis of size 1 broadcasts."""

    terms: list[str]
    output: str
    sizes: dict[str, int]

    @staticmethod
    def of(equation: str, shapes: Sequence[tuple[int, ...]]) -> Equation:
        terms, output = _without_ellipses(equation.replace(" ", ""), list(map(len, shapes)))
        sizes: dict[str, int] = {}
        for term, shape in zip(terms, shapes, strict=True):
            for label, size in zip(term, shape, strict=True):
                if sizes.get(label, 1) == 1:
                    sizes[label] = size
                if size not in (1, sizes[label]) or size != shape[term.index(label)]:
                    listed = list(map(list, shapes))
                    raise ShapeError(f"shapes {listed} do not fit the equation {equation!r}")
        return Equation(terms, output, sizes)

    def shape(self, labels: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in labels)


def _without_ellipses(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with a letter for every axis."""
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, t) for t in (*terms, output)):
        raise ShapeError(f"{equation!r} is not an equation for {len(ranks)} operand(s)")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [t.replace("...", spare[:n][::-1]) for t, n in zip(terms, hidden, strict=True)]
    output = output.replace("...", spare[: max(hidden)][::-1])
    is_known = set(output) <= set("".join(terms)) and len(set(output)) == len(output)
    if list(map(len, terms)) != ranks or not is_known:
        raise ShapeError(f"operands of rank {ranks} do not fit the equation {equation!r}")
    return terms, output
