"""Let `torch.jit.trace` record a whole call, so that no size is fixed in the trace.

The tracer gives sizes as tensors, and forgets any arithmetic on them that passes through Python
numbers. So the call becomes one node, which repeats it on the tensors and sizes of each later run.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolt.ops.named import FUNCTIONS

_TENSOR = "tensor"


def record(name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    tensors: list[Tensor] = []

    def encoded(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        tensors.append(value if isinstance(value, Tensor) else torch.as_tensor(value))
        return {_TENSOR: len(tensors) - 1}

    text = json.dumps([arguments, options], default=encoded)
    return torch.ops.convolt.call(tensors, name, text)


def _replay(tensors: Sequence[Tensor], name: str, text: str) -> Any:
    def decoded(fields: dict[str, Any]) -> Any:
        return tensors[fields[_TENSOR]] if _TENSOR in fields else fields

    if name not in FUNCTIONS:
        raise RuntimeError(f"this trace calls {name}; import that module first")
    arguments, options = json.loads(text, object_hook=decoded)
    return FUNCTIONS[name](*arguments, **options)


torch.library.define("convolt::call", "(Tensor[] tensors, str name, str arguments) -> Tensor")
torch.library.impl("convolt::call", "CompositeImplicitAutograd", _replay)
