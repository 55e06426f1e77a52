"""The exceptions that convolt raises for bad input."""


class ConvoltError(ValueError):
    """Base of the errors whose message is meant for the user."""


class ModelError(ConvoltError):
    """A model is unreadable, invalid or uses something that convolt refuses."""


class InputError(ConvoltError):
    """A feed, file or option is not what the model or command expects."""


class ShapeError(ConvoltError):
    """Shapes and attributes break an operator's rules."""


class LimitError(ModelError):
    """A model or its input is past one of the limits in `convolt.limits`."""
