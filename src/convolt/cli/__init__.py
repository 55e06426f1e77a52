"""The `convolt` command: parse, call, print."""

from convolt.cli.app import app, main

__all__ = ["app", "main"]
