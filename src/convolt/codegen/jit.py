"""Turn a finished builder into machine code in this process."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

from convolt import system
from convolt.codegen import cache
from convolt.codegen.emitter import Emitter
from convolt.codegen.target import Target
from convolt.locks import new_lock
from convolt.signals import interruptible

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_TRIPLE = llvm.get_process_triple()
_compiling = new_lock(is_innermost=True)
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
            with _compiling, interruptible():
                address = _load(self.image)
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
    with interruptible():
        code = cache.read(key)
        if code is None:
            code = _object_code(build())
            cache.write(key, code)
            gc.collect(0)  # the builder is full of cycles, and planning pauses the collector
    return Code(code).address()


def _object_code(emitter: Emitter) -> bytes:
    with _compiling:  # threads take turns only in LLVM itself
        machine = _machine(emitter.target)
        return bytes(machine.emit_object(optimised(emitter, machine)))


def optimised(emitter: Emitter, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Return a function's module, ready for that machine's code generator."""
    emitter.module.triple = machine.triple
    emitter.module.data_layout = str(machine.target_data)
    module = llvm.parse_assembly(str(emitter.module))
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


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    # The older linker may put sections far apart, and crashes on COFF. For "jitdefault", llvmlite
    # takes the large code model, and ELF.
    reloc, codemodel = ("pic", "small") if system.HAS_JIT_LINK else ("default", "jitdefault")
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel=codemodel
    )


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(use_jit_link=system.HAS_JIT_LINK)
