"""The `convolt` command: parse, call, print."""

from convolt.imports import SYMPY, postponing

with postponing(*SYMPY):
    from convolt.cli.app import app, main

__all__ = ["app", "main"]
