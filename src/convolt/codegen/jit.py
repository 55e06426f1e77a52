"""Turn a finished builder into machine code in this process."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from convolt import system
from convolt.codegen import cache
from convolt.codegen.emitter import Emitter
from convolt.codegen.target import Target
from convolt.locks import new_lock
from convolt.signals import interruptible

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_TRIPLE = llvm.get_process_triple()
_linking = new_lock(is_innermost=True)
# A function's key picks its lock, so that it is built once, and others are built meanwhile.
_building = [new_lock(is_innermost=True) for _ in range(256)]
_idle_machines: defaultdict[Target, list[llvm.TargetMachine]] = defaultdict(list)
_library_numbers = itertools.count()
_libraries: list[llvm.ResourceTracker] = []  # each owns the code of one function
_addresses: dict[Code, int] = {}
_codes: dict[int, Code] = {}


class Code(NamedTuple):
    """The object file of one function."""

    image: bytes

    @staticmethod
    def at(address: int) -> Code:
        return _codes[address]

    def address(self) -> int:
        """Return the lasting address of the function, which is linked once in a process."""
        if self not in _addresses:
            with _linking, interruptible():
                address = _addresses.get(self) or _load(self.image)
                _codes[address], _addresses[self] = self, address
        return _addresses[self]


def compiler_identity() -> str:
    """Return what code depends on, besides its source and its target."""
    return f"{_TRIPLE} {llvm.llvm_version_info}"


def compile_function(name: str, target: Target, build: Callable[[], Emitter]) -> int:
    """Return the lasting address of a function, from the disk cache or else freshly built.

    The name must tell it from any other function that convolt's source can build.
    """
    key = repr((name, target.name, target.cpu, target.features, compiler_identity()))
    with _building[hash(key) % len(_building)], interruptible():
        code = cache.read(key)
        if code is None:
            code = _object_code(build())
            cache.write(key, code)
            gc.collect(0)  # the builder is full of cycles, and planning pauses the collector
    return Code(code).address()


def _object_code(emitter: Emitter) -> bytes:
    idle = _idle_machines[emitter.target]
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(emitter.target)
    with optimised(emitter, machine) as module:
        code = _emit_object(machine, module)
    idle.append(machine)
    return code


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """Do what `machine.emit_object` does, but without llvmlite's lock around all of LLVM.

    LLVM allows that to threads that share neither a context nor a machine.
    """
    with ffi.OutputString() as error:
        buffer = _unlocked_emit()(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@functools.cache
def _unlocked_emit() -> Callable[..., object]:
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    signature = ctypes.CFUNCTYPE(locked.restype, *locked.argtypes)
    return signature(("LLVMPY_TargetMachineEmitToMemory", ffi.lib))


def optimised(emitter: Emitter, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Return a function's module, in a context of its own, ready for that machine."""
    emitter.module.triple = machine.triple
    emitter.module.data_layout = str(machine.target_data)
    module = llvm.parse_assembly(str(emitter.module), llvm.create_context())
    module.verify()
    # Kernels are already vectorised and unrolled, so the full pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _load(code: bytes) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol("entry").link(_linker(), f"convolt{next(_library_numbers)}")
    _libraries.append(library)
    return int(library["entry"])


def _new_machine(target: Target) -> llvm.TargetMachine:
    # The older linker may put sections far apart, and crashes on COFF. For "jitdefault", llvmlite
    # takes the large code model, and ELF.
    reloc, codemodel = ("pic", "small") if system.HAS_JIT_LINK else ("default", "jitdefault")
    # Level 2 takes a tenth longer, and its kernels are no faster.
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(
        cpu=target.cpu, features=target.features, opt=1, reloc=reloc, codemodel=codemodel
    )


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(use_jit_link=system.HAS_JIT_LINK)
