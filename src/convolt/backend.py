"""convolt behind ONNX's backend interface. Pass this module to `onnx.backend.test.BackendTest`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from convolt.errors import InputError
from convolt.inference import InferenceSession


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a mapping by name, a sequence in the inputs' order, or a single array."""
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self.session.get_inputs()]
            values = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(values) != len(names):
                raise InputError(f"the model takes the inputs {names}, got {len(values)} values")
            inputs = dict(zip(names, values, strict=True))
        feeds = {
            name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in inputs.items()
        }
        return tuple(self.session.run(None, feeds))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise InputError(f"convolt runs models on the CPU, not on {device!r}")
        return PreparedModel(
            InferenceSession(model.SerializeToString(), threads=kwargs.get("threads"))
        )

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper, arrays = onnx.helper, [np.asarray(x) for x in inputs]
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in zip(filter(None, node.input), arrays, strict=True)
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in filter(None, node.output)]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs), opset_imports=[opset]
        )
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
