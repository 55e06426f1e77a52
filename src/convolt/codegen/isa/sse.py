"""SSE 4.2."""

from convolt.codegen.isa.x86 import X86


class Sse(X86):
    has_masked_moves = False


ISA = Sse("sse", ("sse4.2", "popcnt"), vector_bytes=16, registers=16, cpu="x86-64-v2")
