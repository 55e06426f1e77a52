"""Race `torch.compile(backend="convolt")` against eager PyTorch, and print Markdown tables.

`inference` also races Inductor with freezing, and `InferenceSession` on an exported file. It needs
timm, torchvision and a C++ compiler. Times to compile are those of a first call, after a small
model has paid for the imports. For cold ones, point CONVOLT_CACHE and TORCHINDUCTOR_CACHE_DIR at
empty folders.
"""

from __future__ import annotations

import argparse
import copy
import io
import itertools
import statistics
import time
import warnings
from collections.abc import Callable

import tables
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn

import convolt
from convolt.accuracy import compare
from convolt.bench import timing

COMPILERS = ("Inductor", "convolt")
MODELS = (
    "resnet18",
    "resnet50",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "regnety_008",
    "convnext_tiny",
    "vit_small_patch16_224",
    "deit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
    "mobilevit_xs",
    "unet",
)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(itertools.starmap(self.block, itertools.pairwise((3, *widths))))
        self.up = nn.ModuleList(self.block(a + b, b) for a, b in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        layers = []
        for n in (inputs, outputs):
            conv = nn.Conv2d(n, outputs, 3, padding=1, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([skips.pop(), F.interpolate(x, None, 2, "bilinear")], 1))
        return self.head(x)


def create(name: str) -> tuple[nn.Module, int]:
    """Return a model with random weights, and the side of its images."""
    torch.manual_seed(0)
    if name == "unet":
        return UNet(), 256
    import timm

    model = timm.create_model(name)
    return model, model.default_cfg["input_size"][-1]


def awakened(model: nn.Module, side: int) -> nn.Module:
    """Open the branches that start closed, and fit the statistics, so that every layer matters."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and not name.endswith("bias") and parameter.abs().max() < 1e-3:
            parameter.fill_(0.2)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, side, side)], model)
    return model.eval()


def compiled(engine: str, model: nn.Module, x: torch.Tensor) -> Callable:
    """Freezing also changes how PyTorch captures a graph, so it is on for Inductor alone."""
    with torch._inductor.config.patch(freezing=engine == "Inductor"):
        result = torch.compile(copy.deepcopy(model), backend=engine.lower())
        result(x)
    return result


def exported(model: nn.Module, x: torch.Tensor) -> Callable[[torch.Tensor], object]:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, input_names=["x"], opset_version=20, dynamo=False)
    session, feeds = convolt.InferenceSession(file.getvalue(), threads=torch.get_num_threads()), {}
    feeds["x"] = x.numpy()
    return lambda _: session.run(None, feeds)


@torch.no_grad()
def inference(names: list[str], seconds: float) -> None:
    for engine in COMPILERS:
        small = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Softmax(1)).eval()
        compiled(engine, small, torch.ones(1, 3, 9, 9))
    rivals = ("eager", "Inductor", "session")
    tables.start(
        f"Inference at batch 1, {tables.on_threads(torch.get_num_threads())}",
        "model",
        "convolt, ms",
        *(f"over {rival}" for rival in rivals),
        "compile, s",
        "Inductor's, s",
        "share of the error bound",
    )
    ratios = []
    for name in names:
        torch.compiler.reset()
        model, side = create(name)
        model, x = awakened(model, side), torch.randn(1, 3, side, side)
        engines, waits = {"eager": model, "session": exported(model, x)}, {}
        for engine in COMPILERS:
            start, engines[engine] = time.perf_counter(), compiled(engine, model, x)
            waits[engine] = time.perf_counter() - start
        accuracy = compare(engines["convolt"](x).numpy(), model(x).numpy())
        runners = {engine: lambda _, run=run, x=x: run(x) for engine, run in engines.items()}
        times = timing.race(runners, rounds=3, seconds=seconds)
        ratios.append([times[rival].ms / times["convolt"].ms for rival in rivals])
        tables.row(
            name,
            f"{times['convolt'].ms:.2f}",
            *(f"{ratio:.2f}x" for ratio in ratios[-1]),
            *(f"{waits[engine]:.1f}" for engine in ("convolt", "Inductor")),
            accuracy.problem or f"{accuracy.share_of_bound:.0%}",
        )
    means = (f"**{statistics.geometric_mean(c):.2f}x**" for c in zip(*ratios, strict=True))
    tables.row("**geometric mean**", "", *means, "", "", "")


def trainer(model: nn.Module, run: Callable, batch: tuple) -> Callable[[int], float]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)

    def step(_: int) -> float:
        loss = F.cross_entropy(run(batch[0]), batch[1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def training(steps: int = 20) -> None:
    tables.start(
        f"Training on one batch, {tables.on_threads(torch.get_num_threads())}",
        "model",
        "eager step, ms",
        "convolt, ms",
        "speed-up",
        "first loss",
        f"after {steps} steps, eager",
        "convolt",
    )
    for name, shape, labels in (
        ("unet", (2, 3, 128, 128), (2, 128, 128)),
        ("resnet18", (8, 3, 128, 128), (8,)),
    ):
        model = create(name)[0]
        twin, batch = copy.deepcopy(model), (torch.randn(shape), torch.randint(2, labels))
        trainers = {
            "eager": trainer(model, model, batch),
            "convolt": trainer(twin, torch.compile(twin, backend="convolt"), batch),
        }
        losses = [[step(0) for _ in range(steps)] for step in trainers.values()]
        eager, ours = (time.ms for time in timing.race(trainers, rounds=3, seconds=0.4).values())
        tables.row(
            f"{name}, {'x'.join(map(str, shape))}",
            f"{eager:.1f}",
            f"{ours:.1f}",
            f"{eager / ours:.2f}x",
            *(f"{loss:.5f}" for loss in (losses[0][0], losses[0][-1], losses[1][-1])),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("inference", "training"))
    parser.add_argument("models", nargs="*", default=MODELS, help="timm's names, or unet")
    parser.add_argument("--seconds", type=float, default=0.2, help="the time of a round")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    if arguments.part == "inference":
        inference(arguments.models, arguments.seconds)
    else:
        training()
