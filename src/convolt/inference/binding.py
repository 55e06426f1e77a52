"""`IOBinding`: feeds and result buffers that are named once, and used by many runs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from convolt.errors import InputError
from convolt.inference.exceptions import catchable
from convolt.inference.handover import translated
from convolt.inference.options import RunOptions
from convolt.inference.values import (
    OrtValue,
    array_at,
    check_device,
    check_fit,
    checked_value,
    contents_of,
)

if TYPE_CHECKING:
    from convolt.inference.session import InferenceSession


class IOBinding:
    """Bound memory is read and written by each run, so the caller must keep it alive."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._feeds: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}
        self._twin: Any = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if twin := self._foreign():
            twin.bind_cpu_input(name, arr_on_cpu)
        else:
            self._bind_feed(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        if twin := self._foreign():
            twin.bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        else:
            check_device(device_type)
            self._bind_feed(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if twin := self._foreign():
            twin.bind_ortvalue_input(name, translated(ortvalue))
        else:
            self._bind_feed(name, contents_of(checked_value(f"input {name!r}", ortvalue)))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output: in the memory at buffer_ptr, or else as a new value from each run."""
        if twin := self._foreign():
            twin.bind_output(name, device_type, device_id, element_type, shape, buffer_ptr)
            return
        check_device(device_type)
        if buffer_ptr is None:
            self._bind_buffer(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r}: a buffer needs its element_type and shape")
        else:
            self._bind_buffer(name, OrtValue(array_at(buffer_ptr, shape, element_type)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if twin := self._foreign():
            twin.bind_ortvalue_output(name, translated(ortvalue))
        else:
            check_device(checked_value(f"output {name!r}", ortvalue).device_name())
            self._bind_buffer(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs in the order in which they were bound."""
        if self._twin is not None:
            return list(self._twin.get_outputs())
        return [self._results.get(name) or OrtValue(None) for name in self._buffers]

    def copy_outputs_to_cpu(self) -> list[Any]:
        if self._twin is not None:
            return list(self._twin.copy_outputs_to_cpu())
        return [copy.deepcopy(contents_of(value)) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()
        if self._twin is not None:
            self._twin.clear_binding_inputs()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()
        if self._twin is not None:
            self._twin.clear_binding_outputs()

    def synchronize_inputs(self) -> None:
        """Wait for other devices, of which only a session that was handed over has any."""
        if self._twin is not None:
            self._twin.synchronize_inputs()

    def synchronize_outputs(self) -> None:
        if self._twin is not None:
            self._twin.synchronize_outputs()

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if session is not self._session:
            raise InputError("the binding belongs to another session")
        if twin := self._foreign():
            session._peer.run_with_iobinding(twin, translated(run_options))
            return
        if not self._buffers:
            raise InputError("no output is bound; call bind_output first")
        results = session._run(self._buffers, self._feeds, run_options)
        bound = list(zip(self._buffers.items(), results, strict=True))
        # All are checked first, so that a failed run leaves every buffer as it was.
        for (name, buffer), result in bound:
            if buffer is not None:
                check_fit(f"the buffer of output {name!r}", buffer.numpy(), result)
        for (name, buffer), result in bound:
            if buffer is None:
                self._results[name] = OrtValue(result)
            else:
                buffer.update_inplace(result)

    def _bind_feed(self, name: str, feed: Any) -> None:
        ports = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        _check_name("input", name, [port.name for port in ports])
        self._feeds[name] = feed

    def _bind_buffer(self, name: str, buffer: OrtValue | None) -> None:
        _check_name("output", name, [port.name for port in self._session.get_outputs()])
        self._buffers[name] = buffer
        self._results[name] = buffer or OrtValue(None)

    def _foreign(self) -> Any:
        """Return ONNX Runtime's binding if it has the session, which it may have got only now."""
        if self._twin is None and self._session._peer is not None:
            self._twin = self._session._peer.io_binding()
            for name, feed in self._feeds.items():
                self._twin.bind_cpu_input(name, feed)
            for name, buffer in self._buffers.items():
                if buffer is None:
                    self._twin.bind_output(name)
                else:
                    self._twin.bind_ortvalue_output(name, translated(buffer))
        return self._twin


def _check_name(kind: str, name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise catchable(InputError(f"unknown {kind} {name!r}; the model has {names}"))
