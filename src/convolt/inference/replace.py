"""Make `import onnxruntime` give convolt."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from convolt.errors import ConvoltError, InputError, ModelError
from convolt.inference import options, session, signature

_VERSION = "1.32.0"  # the release whose behaviour is followed; applications compare versions

_NAMES = {
    "InferenceSession": session.InferenceSession,
    "NodeArg": signature.NodeArg,
    "ModelMetadata": signature.ModelMetadata,
    "SessionOptions": options.SessionOptions,
    "RunOptions": options.RunOptions,
    "GraphOptimizationLevel": options.GraphOptimizationLevel,
    "ExecutionMode": options.ExecutionMode,
    "ExecutionOrder": options.ExecutionOrder,
    "get_available_providers": options.get_available_providers,
    "get_all_providers": options.get_available_providers,
    "get_device": options.get_device,
    "set_default_logger_severity": options.set_default_logger_severity,
    "set_default_logger_verbosity": lambda verbosity: None,
    "disable_telemetry_events": lambda: None,
    "__version__": _VERSION,
}
_ERRORS = {
    "Fail": ConvoltError,
    "RuntimeException": ConvoltError,
    "InvalidArgument": InputError,
    **dict.fromkeys(
        ("InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"), ModelError
    ),
}


def replace_onnxruntime() -> None:
    """Make `onnxruntime` name convolt in this process, whether or not the real one is installed.

    Call it before importing the application: names already taken with `from onnxruntime import`
    keep their meaning.
    """
    real = sys.modules.get("onnxruntime")
    if real is not None:
        vars(real).update(_NAMES)  # for modules that already hold it
        return
    modules = {
        "onnxruntime": _NAMES,
        "onnxruntime.capi": {},
        "onnxruntime.capi.onnxruntime_pybind11_state": _NAMES | _ERRORS,
        "onnxruntime.capi.onnxruntime_inference_collection": _NAMES,
    }
    for name, contents in modules.items():
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
