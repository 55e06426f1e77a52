"""AVX2 with the dot products of AVX-VNNI, as Intel's laptops and desktops have it."""

from __future__ import annotations

from dataclasses import replace

from convolt.codegen.isa import avx2

ISA = replace(
    avx2.ISA,
    name="avxvnni",
    required=(*avx2.ISA.required, "avxvnni"),
    optional=(*avx2.ISA.optional, "avxvnni"),
)
