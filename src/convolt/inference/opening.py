"""Open a model: from the cache if it was stored there, and otherwise from ONNX.

Nothing here imports onnx, the passes or the planner until a model has to be loaded.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from convolt.codegen import cache, compiler_identity, current_target
from convolt.collector import collector_paused
from convolt.data_files import FOLDER_ENTRY, confined, data_folders
from convolt.errors import InputError, LimitError, ModelError
from convolt.inference import archive
from convolt.inference.options import SessionOptions, config_entry
from convolt.inference.served import ServedModel
from convolt.inference.signature import NodeArg
from convolt.inference.stored import Prepared, Sizes, StoredModel
from convolt.runtime import thread_count
from convolt.signals import interruptible

if TYPE_CHECKING:
    from convolt.inference.compiled import CompiledModel

_MOST_SIZES = 16  # in one entry


class Recipe:
    """All that a model is prepared from, and so the key of its entry."""

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        options: SessionOptions,
        threads: int | None,
        target: str | None,
        disabled: frozenset[str],
        precision: str,
    ) -> None:
        self._source, self._options = source, options
        self._wanted = threads, target, disabled, precision
        self._external: dict[str, bytes] = {}

    def load(self, *, to_store: bool = False) -> CompiledModel:
        def note(locations: list[str]) -> None:
            self._external = self._digests(locations)

        with collector_paused():
            from convolt.inference.compiled import CompiledModel

            return CompiledModel(
                self._source, self._options, *self._wanted, note_external=note if to_store else None
            )

    def is_storable(self) -> bool:
        """Return whether the key can say all about the model, and loading has no other effect."""
        options, source = self._options, self._source
        if not isinstance(options, SessionOptions):  # ONNX Runtime's class hides what was added
            return not options.optimized_model_filepath and _is_readable_twice(source)
        given = options.initializers or options.external_initializers or options.external_files
        return not (given or options.optimized_model_filepath) and _is_readable_twice(source)

    def stored(self) -> StoredModel | None:
        """Return the model from the cache, if it is there with the same external data."""
        # An entry's name begins with the model's size, so that most other models are not hashed.
        prefix = f"{self._size()}-"
        if not any(path.name.startswith(prefix) for path in cache.entries(archive.SUFFIX)):
            return None
        path = self.path()
        if (entry := archive.read(path)) is None:
            return None
        self._external = entry.contents.external
        if self._digests(self._external) != self._external:
            return None
        threads, target, *_ = self._wanted
        # The bytes of a model are not kept: they would be a private copy of its weights.
        again = None if isinstance(self._source, bytes) else self
        reload = functools.partial(_reloaded, again, path)
        return entry.using(
            lambda: StoredModel(entry, thread_count(threads), current_target(target), reload)
        )

    def store(
        self,
        path: Path,
        model: CompiledModel,
        feeds: Mapping[str, Any],
        earlier: Iterable[Sizes] = (),
    ) -> bool:
        """Write the entry of a model that was loaded `to_store`, unless its runs need the graph."""
        prepared = Prepared.of(model, feeds, earlier, self._external)
        if prepared is not None:
            archive.write(path, prepared, model.__getstate__())
        return prepared is not None

    def is_unchanged(self, path: Path) -> bool:
        """Return whether the files are still those that gave this path, and the last load."""
        with contextlib.suppress(OSError):
            return self.path() == path and self._digests(self._external) == self._external
        return False

    def path(self) -> Path:
        """Return that of the entry. Its external data is named, and checked, inside it."""
        (threads, target, disabled, precision), options = self._wanted, self._options
        sizes = [getattr(options, name, {}) for name in ("free_dimensions", "denoted_dimensions")]
        key = (
            _digest(self._source),
            [sorted(given.items()) for given in sizes],
            (thread_count(threads), sorted(disabled), precision),
            (current_target(target), compiler_identity(), np.__version__, sys.version),
            _source_digest(),
        )
        name = f"{self._size()}-{hashlib.sha256(repr(key).encode()).hexdigest()}{archive.SUFFIX}"
        return cache.folder() / name

    def _size(self) -> int:
        source = self._source
        return len(source) if isinstance(source, bytes) else Path(source).stat().st_size

    def _digests(self, locations: Iterable[str]) -> dict[str, bytes]:
        """Leave out a file that may not be read. Loading then says why."""
        folders, found = data_folders(self._source, config_entry(self._options, FOLDER_ENTRY)), {}
        for location in locations:
            with contextlib.suppress(OSError, ValueError, TypeError):
                if (path := confined(location, folders)).is_file():
                    found[location] = _digest(path)
        return found


def open_model(recipe: Recipe) -> ServedModel:
    """With CONVOLT_STORE, a model that is not in the cache goes there after its first run."""
    setting = os.environ.get("CONVOLT_STORE", "").strip()
    if setting not in ("", "0", "1"):
        raise InputError(f"CONVOLT_STORE must be 0 or 1, got {setting!r}")
    path = None
    with contextlib.suppress(OSError):  # loading says what is wrong with the model's file
        if recipe.is_storable():
            if (stored := recipe.stored()) is not None:
                return stored
            path = recipe.path() if setting == "1" else None
    model = recipe.load(to_store=path is not None)
    if path is not None and model.engine.only_stage() and recipe.is_unchanged(path):
        model.after_first_run = functools.partial(_store_if_possible, recipe, path)
    return model


def store_model(recipe: Recipe, make_feeds: Callable[[list[NodeArg]], Mapping[str, Any]]) -> bool:
    """Run a model and store it, with the sizes that its entry has. Return whether it can be.

    Either way, the code for other sizes is cached too.
    """
    path = recipe.path() if recipe.is_storable() else None
    model = recipe.load(to_store=True)
    feeds = model.checked(make_feeds(model.inputs(with_default=False)))
    model.compute(feeds, None, None)
    is_stored = False
    if path is not None and recipe.is_unchanged(path):
        is_stored = recipe.store(path, model, feeds, _stored_sizes(path)[1 - _MOST_SIZES :])
    model.compile_for_other_sizes(feeds)
    return is_stored


def _stored_sizes(path: Path) -> list[Sizes]:
    """The entry is closed on return: Windows cannot replace a file that is mapped."""
    entry = archive.read(path)
    return list(entry.contents.plans if entry else ())


def _store_if_possible(
    recipe: Recipe, path: Path, model: CompiledModel, feeds: Mapping[str, Any]
) -> None:
    with interruptible(), contextlib.suppress(OSError, LimitError):
        recipe.store(path, model, feeds)


def _reloaded(recipe: Recipe | None, path: Path) -> CompiledModel:
    with contextlib.suppress(OSError):
        path.unlink()
    if recipe is not None and recipe.is_unchanged(path):
        model = recipe.load()
        if recipe.is_unchanged(path):
            return model
    raise ModelError(
        f"{path} is damaged, and the model that it was made from is gone; make a new session"
    )


def _is_readable_twice(source: str | os.PathLike[str] | bytes) -> bool:
    return isinstance(source, bytes) or Path(source).is_file()  # a pipe is not


def _digest(source: str | os.PathLike[str] | bytes) -> bytes:
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@functools.cache
def _source_digest() -> bytes:
    return cache.source_digest(".")
