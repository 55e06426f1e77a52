"""Export a set of vision models to single-file ONNX with deterministic weights.

Usage: make_models.py OUT_DIR [NAME...]

With no NAME, every model is exported. The two ResNets are pretrained and are
downloaded from Hugging Face. The rest have seeded random weights with
calibrated BatchNorm statistics. A model is only written if its activations
are well scaled, its output depends on its input, and ONNX Runtime agrees with
PyTorch on it.

Requires torch==2.14.1, torchvision==0.29.1, timm, onnx, onnxscript and onnxruntime,
best in a virtual environment of their own.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import onnx
import onnxruntime as ort
import timm
import torch
import torch.nn.functional as F
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torchvision.models import get_model

Shape = tuple[int, ...]

SEED = 0
CALIBRATION_BATCHES = 3
CALIBRATION_BATCH_SIZE = 4
ACTIVATION_RMS_RANGE = (1e-3, 1e3)
MIN_SENSITIVITY = 0.02
MAX_EXPORT_ERROR = 1e-3

BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
WEIGHTED_LAYERS = (nn.Conv2d, nn.Conv3d, nn.Linear)


@dataclass(frozen=True)
class Spec:
    """How to build and export one model."""

    build: Callable[[], nn.Module]
    shape: Shape = (1, 3, 224, 224)
    pretrained: bool = False
    dynamo: bool = False  # torch.export at opset 18, else TorchScript at opset 17
    dynamic: bool = False  # symbolic batch, height and width


class CheckError(RuntimeError):
    """A model would be useless as a correctness test."""


class UNet(nn.Module):
    """A small U-Net with bilinear upsampling and concatenated skips."""

    def __init__(self, widths: Shape = (16, 32, 64, 128, 256), classes: int = 2) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._block(i, o) for i, o in pairwise((3, *widths)))
        rev = widths[::-1]
        self.up = nn.ModuleList(self._block(i + o, o) for i, o in pairwise(rev))
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        for channels in (inputs, outputs):
            conv = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = block(torch.cat([skip, x], dim=1))
        return self.head(x)


class Segmenter(nn.Module):
    """A torchvision segmentation model that returns only its main output."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = get_model(name, weights=None, weights_backbone=None)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)["out"]


class Detector(nn.Module):
    """SSDLite up to its raw boxes and scores."""

    def __init__(self) -> None:
        super().__init__()
        net = get_model("ssdlite320_mobilenet_v3_large", weights=None, weights_backbone=None)
        self.backbone, self.head = net.backbone, net.head

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(list(self.head(list(self.backbone(x).values())).values()), dim=2)


class CRNN(nn.Module):
    """A text recogniser: convolutions down to one row, then two bidirectional LSTM layers."""

    def __init__(self, widths: Shape = (64, 128, 256, 256, 512), classes: int = 97) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for number, (inputs, outputs) in enumerate(pairwise((3, *widths))):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
            layers.append(nn.MaxPool2d((2, 2 if number < 2 else 1)))
        self.features = nn.Sequential(*layers)
        self.sequence = nn.LSTM(widths[-1], 256, num_layers=2, bidirectional=True)
        self.head = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.sequence(self.features(x).squeeze(2).permute(2, 0, 1))[0])


def classifier(name: str, shape: Shape = (1, 3, 224, 224), **options: object) -> Spec:
    """Describe a torchvision classifier with random weights."""
    return Spec(partial(get_model, name, weights=None, **options), shape)


def segmenter(name: str, size: int) -> Spec:
    """Describe a torchvision segmentation model with random weights."""
    return Spec(partial(Segmenter, name), (1, 3, size, size))


def pretrained(name: str) -> Spec:
    """Describe a pretrained timm classifier."""
    return Spec(partial(timm.create_model, name, pretrained=True), pretrained=True)


def random_images(shape: Shape, seed: int) -> Tensor:
    """Return noise plus smooth blobs and a colour cast, with roughly unit variance.

    White noise alone looks the same for every seed after global pooling.
    """
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    lead, spatial = shape[:2], shape[2:]
    mode = "bilinear" if len(spatial) == 2 else "trilinear"
    blobs = F.interpolate(randn(*lead, *[8] * len(spatial)), size=spatial, mode=mode)
    return 0.8 * randn(*shape) + 0.7 * blobs + 0.4 * randn(*lead, *[1] * len(spatial))


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Redraw all parameters so that no weight, bias or scale is trivially 0 or 1."""
    for module in model.modules():
        if isinstance(module, WEIGHTED_LAYERS):
            fan_in = module.weight[0].numel()
            module.weight.normal_(0, math.sqrt(2 / fan_in))
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
        elif isinstance(module, (*BATCH_NORMS, nn.LayerNorm)):
            # A positive shift keeps deep random networks from amplifying rounding error.
            module.weight.uniform_(0.5, 1.0)
            module.bias.normal_(0.5, 0.2)
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):  # ConvNeXt starts these at 1e-6
            parameter.uniform_(0.1, 0.5)


@torch.no_grad()
def calibrate(model: nn.Module, shape: Shape) -> None:
    """Set BatchNorm running statistics from a few batches, with dropout off."""
    norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS)]
    if not norms:
        return
    model.eval()
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # plain average over the batches
        norm.train()
    for batch in range(CALIBRATION_BATCHES):
        model(random_images((CALIBRATION_BATCH_SIZE, *shape[1:]), seed=100 + batch))
    model.eval()


def rms(x: Tensor) -> float:
    """Return the root mean square of a tensor."""
    return float(x.square().mean().sqrt())


@torch.no_grad()
def check_signal(model: nn.Module, shape: Shape) -> str:
    """Check that activations are well scaled and the output depends on the input."""
    levels: list[float] = []
    hooks = [
        module.register_forward_hook(lambda _module, _args, out: levels.append(rms(out)))
        for module in model.modules()
        if isinstance(module, WEIGHTED_LAYERS)
    ]
    first, second = (model(random_images(shape, seed)) for seed in (1, 2))
    for hook in hooks:
        hook.remove()
    sensitivity = rms(first - second) / rms(first)
    summary = f"activation rms {min(levels):.2g}..{max(levels):.2g}, sensitivity {sensitivity:.2f}"
    low, high = ACTIVATION_RMS_RANGE
    if not (all(low < level < high for level in levels) and sensitivity > MIN_SENSITIVITY):
        raise CheckError(summary)
    return summary


@torch.no_grad()
def check_export(model: nn.Module, spec: Spec, path: Path) -> str:
    """Check that the file is valid ONNX and computes what the PyTorch model does."""
    onnx.checker.check_model(path, full_check=True)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    errors = []
    for shape in [spec.shape, (2, 3, 161, 203)] if spec.dynamic else [spec.shape]:
        x = random_images(shape, seed=3)
        expected = model(x)
        actual = torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
        errors.append(float((actual - expected).abs().max() / expected.abs().max()))
    summary = f"export error {max(errors):.1e}"
    if not all(error < MAX_EXPORT_ERROR for error in errors):
        raise CheckError(summary)
    return summary


def write_onnx(model: nn.Module, spec: Spec, path: Path) -> None:
    """Export to one file with an input named "input" and an output named "output"."""
    axes = {0: "batch", 2: "height", 3: "width"}
    # torch.export specialises dimensions of size 1, so trace a dynamic batch at 2.
    example = random_images((2, *spec.shape[1:]) if spec.dynamic else spec.shape, seed=1)
    run = partial(
        torch.onnx.export, model, (example,), path, input_names=["input"], output_names=["output"]
    )
    if spec.dynamo:
        shapes = (axes,) if spec.dynamic else None
        run(
            dynamo=True, opset_version=18, dynamic_shapes=shapes, external_data=False, verbose=False
        )
        proto = onnx.load(path)
        for node in proto.graph.node:
            del node.metadata_props[:]  # stack traces with local paths
        onnx.save(proto, path)
    else:
        with torch.no_grad():
            is_map = model(example).ndim == 4
        named = {"input": axes, "output": {0: "batch"}}
        if is_map:
            named["output"] = axes
        run(dynamo=False, opset_version=17, dynamic_axes=named if spec.dynamic else None)


def add_imagenet_labels(path: Path) -> None:
    """Store the class names where `convolt run` looks for them."""
    proto = onnx.load(path)
    labels = ImageNetInfo().label_descriptions()
    onnx.helper.set_model_props(proto, {"labels": json.dumps(labels)})
    onnx.save(proto, path)


def export(spec: Spec, path: Path) -> str:
    """Build, check and export one model; return a summary of the checks."""
    torch.manual_seed(SEED)
    model = spec.build().eval()
    if not spec.pretrained:
        torch.manual_seed(SEED)
        randomise(model)
        calibrate(model, spec.shape)
    signal = check_signal(model, spec.shape)
    draft = path.with_suffix(".part")
    try:
        write_onnx(model, spec, draft)
        if spec.pretrained:
            add_imagenet_labels(draft)
        agreement = check_export(model, spec, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return f"{signal}, {agreement}"


def main(models: Mapping[str, Spec]) -> int:
    """Export the models named on the command line; return the exit status."""
    parser = argparse.ArgumentParser(description="Export vision models to ONNX.")
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(models))
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in models]:
        parser.error(f"unknown model: {', '.join(unknown)}")
    torch.set_num_threads(1)  # calibration sums must not depend on the core count
    args.out_dir.mkdir(parents=True, exist_ok=True)
    status = 0
    for name in args.names or models:
        try:
            print(f"{name}: {export(models[name], args.out_dir / f'{name}.onnx')}", flush=True)
        except CheckError as error:
            print(f"{name}: FAILED: {error}", file=sys.stderr, flush=True)
            status = 1
    return status


SHUFFLENET = classifier("shufflenet_v2_x1_0")
LRASPP = segmenter("lraspp_mobilenet_v3_large", 512)

MODELS: dict[str, Spec] = {
    "shufflenet_v2_x1_0": SHUFFLENET,
    "mobilenet_v2": classifier("mobilenet_v2"),
    "mobilenet_v3_large": classifier("mobilenet_v3_large"),
    "efficientnet_b0": classifier("efficientnet_b0"),
    "resnet18": pretrained("resnet18.a1_in1k"),
    "resnet50": pretrained("resnet50.a1_in1k"),
    "lraspp_mobilenet_v3_large": LRASPP,
    "deeplabv3_mobilenet_v3_large": segmenter("deeplabv3_mobilenet_v3_large", 512),
    "unet": Spec(UNet, (1, 3, 256, 256)),
    "r3d_18": classifier("r3d_18", (1, 3, 8, 112, 112)),
    # Architectures outside the suite, to check that tuning carries over.
    "resnext50_32x4d": classifier("resnext50_32x4d"),
    "densenet121": classifier("densenet121"),
    "convnext_tiny": classifier("convnext_tiny"),
    "googlenet": classifier("googlenet", aux_logits=False, init_weights=False),
    "regnet_y_800mf": classifier("regnet_y_800mf"),
    "squeezenet1_1": classifier("squeezenet1_1"),
    "ssdlite": Spec(Detector, (1, 3, 320, 320)),
    "crnn": Spec(CRNN, (1, 3, 32, 256)),
    # The same weights, as the other exporter and dynamic shapes spell them.
    "shufflenet_v2_x1_0_dynamo": replace(SHUFFLENET, dynamo=True),
    "shufflenet_v2_x1_0_dynamic": replace(SHUFFLENET, dynamic=True),
    "shufflenet_v2_x1_0_dynamo_dynamic": replace(SHUFFLENET, dynamo=True, dynamic=True),
    "lraspp_mobilenet_v3_large_dynamo": replace(LRASPP, dynamo=True),
    "lraspp_mobilenet_v3_large_dynamic": replace(LRASPP, dynamic=True),
    "lraspp_mobilenet_v3_large_dynamo_dynamic": replace(LRASPP, dynamo=True, dynamic=True),
}

if __name__ == "__main__":
    sys.exit(main(MODELS))
