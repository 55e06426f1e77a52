"""The inner loops that ARM's cores get. LLVM compiles them on any host."""

import re

import llvmlite.binding as llvm
import pytest

from convolt.codegen import FLOAT32, INT32, Builder, Target, jit
from convolt.codegen.isa import neon
from convolt.kernels.conv.direct import direct, matrix_product
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.products import Fma
from convolt.kernels.products.tile import Panels
from convolt.plan.products import pack_matrices
from convolt.runtime import Setup, Tensor

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@pytest.fixture(params=["neoverse-n1", "neoverse-v2", "apple-m1"])
def setup(request):
    return Setup(Target(neon.ISA, request.param, "", 2**20, False), fits_tiles=False)


def assembly(emitter):
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(
        cpu=emitter.target.cpu, opt=2, reloc="pic", codemodel="small"
    )
    return machine.emit_assembly(jit.optimised(emitter, machine))


def product_loops(call):
    """Return the loops that multiply and have no other branch."""
    text = assembly(call.kernel._build())
    loops = re.finditer(r"^(\.LBB\w+):\n(?:\t(?!b\.|[tc]bn?z).*\n)*\t\S+\t.*\1$", text, re.M)
    return [loop[0] for loop in loops if "fmla" in loop[0]]


def operands(channels):
    shapes = (1, 1000, 64), (1, 64, channels), (1, 1000, channels)
    x, y, out = (Tensor.empty(shape, FLOAT32) for shape in shapes)
    return x, y, Formula().over(out)


@pytest.mark.parametrize("channels", [8, 12, 63])
def test_a_convolutions_sums_stay_in_registers(setup, channels):
    (x, y, out), product = operands(channels), Fma(Panels.derive(setup, channels))
    loops = product_loops(direct(setup, product, [x], pack_matrices(setup, product, y), out))
    assert loops
    for loop in loops:
        assert len(set(re.findall(r"fmla\t(v\d+)\.4s", loop))) >= 20, loop
        assert not re.search(r"\t(ld|st)\w+\t[qds]\d.*\[(sp|x29)|fmadd", loop), loop


def test_apples_cores_multiply_bytes_though_they_report_nothing():
    target = Target(neon.ISA, "apple-m1", "", 2**20, False)
    assert neon.ISA.dots_bytes(target)
    k = Builder(target, INT32, parameters=1)
    words = k.pointer(k.parameters[0], INT32)
    words.store(neon.ISA.dot_bytes(*((words + 4 * i).load() for i in range(3))))
    k.finish(0)
    assert "sdot" in assembly(k)


def test_whole_panels_of_a_ragged_matrix_are_read_without_masks(setup):
    assert product_loops(matrix_product(setup, *operands(63)))
