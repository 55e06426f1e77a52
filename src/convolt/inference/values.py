"""`OrtValue`: an array as ONNX Runtime's interface passes it around."""

from __future__ import annotations

import ctypes
import math
import numbers
from abc import ABCMeta
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import InputError
from convolt.inference import installed

if TYPE_CHECKING:
    import onnx_ir as ir

_DLPACK_CPU = 1


@dataclass(frozen=True)
class OrtDevice:
    """The CPU, which is convolt's only device."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_device(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_vendor_id = device_mem_type = device_id


class OrtValue(metaclass=ABCMeta):  # noqa: B024 (so that ONNX Runtime's class can be registered)
    """A tensor in the CPU's memory or, from a run, also a sequence or nothing.

    Where sessions may be handed over, a value for another device is made by ONNX Runtime.
    """

    def __init__(self, contents: Any) -> None:
        self.contents = contents
        self.twin: Any = None
        """ONNX Runtime's value for the same memory, once it has needed one."""

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Share an array's memory, or copy it if it is not contiguous."""
        if device_type.lower() != "cpu":
            more = {} if vendor_id == -1 else {"vendor_id": vendor_id}
            make = _foreign_class(device_type).ortvalue_from_numpy
            return make(numpy_obj, device_type, device_id, **more)
        if not isinstance(numpy_obj, np.ndarray):
            raise InputError(f"expected a NumPy array, got {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], /, onnx_element_type: int
    ) -> OrtValue:
        """Read an array's bits as another type of the same size, such as bfloat16."""
        dtype = element_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InputError(f"cannot read {data.dtype} as {dtype}, which has another size")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> OrtValue:
        """Return zeros."""
        if device_type.lower() != "cpu" or memory_info is not None:
            more: dict[str, Any] = {} if vendor_id == -1 else {"vendor_id": vendor_id}
            more |= {} if memory_info is None else {"memory_info": memory_info}
            make = _foreign_class(memory_info or device_type).ortvalue_from_shape_and_type
            return make(shape, element_type, device_type, device_id, **more)
        return cls(np.zeros(_checked_shape(shape), element_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Share the memory of a contiguous tensor of any library."""
        if not hasattr(data, "__dlpack_device__"):
            return _foreign_class("a bare DLPack capsule").from_dlpack(data)
        if (device := data.__dlpack_device__()[0]) != _DLPACK_CPU:
            return _foreign_class(device).from_dlpack(data)
        array = np.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise InputError(f"the tensor must be contiguous, got strides {array.strides}")
        return cls(array)

    def numpy(self) -> NDArray[Any]:
        """Return the array itself."""
        if not isinstance(self.contents, np.ndarray):
            raise InputError(f"the value is no tensor, but {type(self.contents).__name__}")
        return self.contents

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Overwrite the elements, and keep their address."""
        fill("the value", self.numpy(), data.numpy() if isinstance(data, OrtValue) else data)

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        return int(_onnx_types().from_numpy(self.numpy().dtype))

    def data_type(self) -> str:
        return _type_name(self.contents)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        is_list = isinstance(self.contents, list)
        return is_list and all(isinstance(item, np.ndarray) for item in self.contents)

    def is_sparse_tensor(self) -> bool:
        return False


def checked_value(what: str, value: Any) -> OrtValue:
    """Take also ONNX Runtime's own values, which modules imported before the swap still make."""
    if not isinstance(value, OrtValue) and type(value).__name__ != "OrtValue":
        raise InputError(f"{what} must be an OrtValue, got {type(value).__name__}")
    checked: OrtValue = value
    return checked


def contents_of(value: OrtValue) -> Any:
    if hasattr(value, "contents"):
        return value.contents
    check_device(value.device_name())
    return value.numpy()


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise InputError(f"convolt keeps tensors on the CPU, not on {device_type!r}")


def element_dtype(element_type: Any) -> np.dtype[Any]:
    """Return the dtype for a NumPy type, or for a number in ONNX's list of types."""
    try:
        is_number = isinstance(element_type, numbers.Integral)
        kind = _onnx_types()(element_type if is_number else _onnx_type(element_type))
        if kind == _onnx_types().STRING or kind.bitwidth < 8:
            raise TypeError("its elements are not whole bytes")
        return kind.numpy()
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot use the element type {element_type!r}: {error}") from error


def array_at(address: int, shape: Sequence[int], element_type: Any) -> NDArray[Any]:
    """Return a view of memory that the caller owns, and must keep."""
    sizes, dtype = _checked_shape(shape), element_dtype(element_type)
    if not (count := math.prod(sizes)):
        return np.empty(sizes, dtype)
    if not isinstance(address, numbers.Integral) or address <= 0:
        raise InputError(f"a buffer's address must be a positive integer, got {address!r}")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(int(address))
    return np.frombuffer(memory, dtype).reshape(sizes)


def check_fit(what: str, target: NDArray[Any], source: Any) -> None:
    if not isinstance(source, np.ndarray):
        raise InputError(f"{what} takes an array, got {type(source).__name__}")
    if (target.dtype, target.shape) != (source.dtype, source.shape):
        raise InputError(
            f"{what} holds {target.dtype} of shape {list(target.shape)}, "
            f"and cannot take {source.dtype} of shape {list(source.shape)}"
        )
    if not target.flags.writeable:
        raise InputError(f"{what} is read-only")


def fill(what: str, target: NDArray[Any], source: NDArray[Any]) -> None:
    check_fit(what, target, source)
    target[...] = source


def _onnx_types() -> type[ir.DataType]:
    import onnx_ir as ir  # slow to import, and a stored model does without it

    return ir.DataType


def _onnx_type(numpy_type: Any) -> ir.DataType:
    if numpy_type is None:  # which NumPy takes for float64
        raise TypeError("it is missing")
    return _onnx_types().from_numpy(np.dtype(numpy_type))


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(size, numbers.Integral) and size >= 0 for size in shape):
        raise InputError(f"sizes must be whole numbers from 0 on, got {list(shape)}")
    return tuple(map(int, shape))


def _type_name(contents: Any) -> str:
    if isinstance(contents, list) and contents:
        return f"seq({_type_name(contents[0])})"
    if isinstance(contents, dict):
        key = "string" if isinstance(next(iter(contents), 0), str) else "int64"
        return f"map({key},tensor(float))"
    if isinstance(contents, np.ndarray):
        return f"tensor({_onnx_types().from_numpy(contents.dtype).name.lower()})"
    return "undefined"


def _foreign_class(device: object) -> type[OrtValue]:
    if installed.fallback is None:
        raise InputError(f"convolt takes only tensors that are on the CPU, got {device!r}")
    foreign: type[OrtValue] = installed.fallback.OrtValue
    return foreign
