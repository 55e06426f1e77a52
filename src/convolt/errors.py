"""The exceptions that convolt raises for bad input, or for want of an optional part."""

from collections.abc import Iterator
from contextlib import contextmanager


class ConvoltError(ValueError):
    """Base of the errors whose message is meant for the user."""


class ModelError(ConvoltError):
    """A model is unreadable, invalid or uses something that convolt refuses."""


class InputError(ConvoltError):
    """A feed, file or option is not what the model or command expects."""


class TerminatedError(InputError):
    """A run was stopped, or not started, because its caller asked for that."""


class ShapeError(ConvoltError):
    """Shapes and attributes break an operator's rules."""


class LimitError(ModelError):
    """A model or its input is past one of the limits in `convolt.limits`."""


class MissingError(ConvoltError, ImportError):
    """An optional package, or a GPU, is not there."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise MissingError(
            f"{package} is not installed; it comes with: pip install 'convolt[{extra}]'"
        ) from error
