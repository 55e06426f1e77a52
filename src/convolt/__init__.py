"""A compiler and operator library for convolutional vision networks."""

import lazy_loader

# Names load on first use, as `__init__.pyi` lists them, so that importing the package is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
