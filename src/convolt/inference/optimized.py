"""The file that `optimized_model_filepath` asks for."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

import onnx
import onnx_ir as ir

from convolt.errors import InputError, ModelError
from convolt.files import writing
from convolt.graph import PORTABLE_RULES, export
from convolt.inference.options import SessionOptions, config_entry
from convolt.inference.zipmap import ZipMap

_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_SMALLEST_EXTERNAL = "session.optimized_model_external_initializers_min_size_in_bytes"

# Quantisers and fusers read this file, and match the patterns that exporters write.
_PLAIN_RULES = {
    "inline_branch",
    "remove_identity",
    "fold_shapes",
    "fold_constants",
    "fold_batch_norm",
    "fold_pad",
}


def save_optimized(
    model: ir.Model, zipmaps: Iterable[ZipMap], options: SessionOptions, disabled: Collection[str]
) -> None:
    """Take over a loaded model, and write it simplified, with only standard operators."""
    wanted = _PLAIN_RULES.difference(disabled) if int(options.graph_optimization_level) else ()
    proto, _ = export.optimize(model, [r for r in PORTABLE_RULES if r.__name__ in wanted])
    for zipmap in zipmaps:
        zipmap.attach(proto.graph)
    path = Path(options.optimized_model_filepath)
    if location := config_entry(options, _DATA_FILE):
        smallest = config_entry(options, _SMALLEST_EXTERNAL) or "1024"
        if not smallest.isdecimal():
            raise InputError(f"{_SMALLEST_EXTERNAL} must be a whole number, got {smallest!r}")
        _move_weights(proto, path.parent, location, int(smallest))
    if proto.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(f"one ONNX file cannot hold over 2 GiB; set the entry {_DATA_FILE!r}")
    with writing(path) as file:
        file.write(proto.SerializeToString())


def _move_weights(proto: onnx.ModelProto, folder: Path, location: str, smallest: int) -> None:
    with writing(folder / location) as file:
        for tensor in proto.graph.initializer:
            if len(data := tensor.raw_data) >= max(smallest, 1):
                onnx.external_data_helper.set_external_data(
                    tensor, location, file.tell(), len(data)
                )
                file.write(data)
                tensor.ClearField("raw_data")
