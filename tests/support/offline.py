"""Compile GPU operators for an H100 without one, and summarise their machine code.

`python -m tests.support.offline [FOLDER]` prints a JSON line per launch, and saves its PTX and SASS
in the folder. TRITON_INTERPRET must not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from convolt.kernels.triton import tiles
from convolt.torch.gpu import plans as gpu_plans

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
_ACCESS = re.compile(r"\b(ld|st)\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s")


def image(*shape, dtype=F32, last=False):
    x = torch.empty(shape, dtype=dtype, device="meta")
    return x.contiguous(memory_format=torch.channels_last) if last else x


def resize(x, *sizes, mode="linear", antialias=False, gradient=False):
    coordinates = "asymmetric" if mode == "nearest" else "half_pixel"
    return (
        gpu_plans.interpolate,
        x,
        sizes,
        [0.0] * len(sizes),
        mode,
        coordinates,
        antialias,
        gradient,
    )


def unfold(x, kernel=3, stride=1):
    return gpu_plans.unfold, x, kernel, stride, 1, 1


def fold(x, side):
    return gpu_plans.fold, x, (side, side), 3, 1, 1, 1


def shuffle(x):
    return gpu_plans.channel_shuffle, x, 2


CASES = {
    "bilinear": resize(image(16, 19, 129, 129), 513, 513),
    "bilinear gradient": resize(image(16, 19, 513, 513), 129, 129, gradient=True),
    "bilinear, 19 channels last": resize(image(16, 19, 129, 129, last=True), 513, 513),
    "bilinear, channels last": resize(image(16, 256, 64, 64, last=True), 128, 128),
    "bilinear gradient, channels last": resize(
        image(16, 256, 128, 128, dtype=BF16, last=True), 64, 64, gradient=True
    ),
    "bilinear, height only": resize(image(16, 512, 64, 400), 128, 400),
    "bilinear gradient with gaps": resize(
        image(16, 64, 32, 32, dtype=F64), 160, 160, gradient=True
    ),
    "bicubic": resize(image(16, 3, 300, 300, dtype=F16), 500, 500, mode="cubic"),
    "antialiased": resize(image(16, 3, 2160, 3840, dtype=F16), 224, 224, antialias=True),
    "nearest, channels last": resize(
        image(16, 256, 40, 40, dtype=F16, last=True), 80, 80, mode="nearest"
    ),
    "nearest, huge planes": resize(image(1, 1, 2**16, 2**16), 2**16, 40_000, mode="nearest"),
    "shuffle": shuffle(image(256, 116, 28, 28)),
    "shuffle, channels last": shuffle(image(256, 116, 28, 28, last=True)),
    "shuffle, tiny": shuffle(image(1, 2, 1, 1, dtype=torch.bool)),
    "unfold": unfold(image(32, 64, 56, 56)),
    "unfold, channels last": unfold(image(32, 64, 56, 56, dtype=F16, last=True)),
    "unfold, huge image": unfold(image(1, 64, 4096, 4096, dtype=BF16), 5, 2),
    "unfold, fractal": unfold(image(32, 4, 56, 56, 16, dtype=F16)),
    "fold": fold(image(32, 64 * 9, 56 * 56), 56),
    "fold, huge image": fold(image(1, 64 * 9, 4096**2, dtype=BF16), 4096),
    "fold, fractal": fold(image(32, 196, 36, 16, 16, dtype=F16), 56),
}


def compile_case(planner, x, *options):
    """Yield each launch's kernel, specialised by Triton just as when it runs."""
    for launch in planner(x, x.device, *options).launches:
        out = image(launch.size, dtype=launch.dtype)
        yield launch.kernel.run(x, out, **launch.arguments, grid=launch.grid, warmup=True)
        x = out


def inspect_binary(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, option, file.name], text=True)


def warp_along_slots(threads_per_warp):
    return json.loads(threads_per_warp)[0 if tiles._SLOTS_COME_FIRST else 1]


def summarise(kernel):
    ptx, resources = kernel.asm["ptx"], inspect_binary(kernel, "-res-usage")
    accesses = {"ld": Counter(), "st": Counter()}
    for kind, count, bits in _ACCESS.findall(ptx):
        accesses[kind][int(count or 1) * int(bits) // 8] += 1
    layouts = re.findall(
        r"tt\.(?:load|store) .*: tensor<\w+x!tt\.ptr<\w+>, (#\w+)>", kernel.asm["ttgir"]
    )
    warps = dict(re.findall(r"(#\w+) = .*threadsPerWarp = (\[.*?\])", kernel.asm["ttgir"]))
    return {
        "kernel": kernel.name,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "loads": accesses["ld"],
        "stores": accesses["st"],
        "threads_along_slots": sorted({warp_along_slots(warps[name]) for name in layouts}),
        "atomics": len(re.findall(r"\b(atom|red)\.", ptx)),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", resources)[1]),
        "stack": int(re.search(r"STACK:(\d+)", resources)[1]),
    }


def main(folder=None):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    for name, case in CASES.items():
        for number, kernel in enumerate(compile_case(*case)):
            print(json.dumps({"case": name, "pass": number, **summarise(kernel)}), flush=True)
            if folder:
                path = Path(folder) / re.sub(r"\W+", "_", f"{name} {number}")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.with_suffix(".ptx").write_text(kernel.asm["ptx"])
                path.with_suffix(".sass").write_text(kernel.asm["sass"])


if __name__ == "__main__":
    main(*sys.argv[1:])
