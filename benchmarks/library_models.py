"""The models that `libraries.py` gives to libraries that ship none.

Those on Hugging Face are downloaded. The others are stand-ins with the signature that the library
expects: another project's trained model, or a network with random weights.
"""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path

import onnx
import workloads

FOLDER = workloads.CACHE / "libraries"
_TOKENIZER = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def folder_of(name: str) -> Path:
    """Return a library's folder of models, which is made on first need."""
    folder, draft = FOLDER / name, FOLDER / f"{name}.part"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        MAKERS[name](draft)
        draft.rename(folder)
    return folder


def _download(repository: str, folder: Path, *files: str) -> None:
    from huggingface_hub import hf_hub_download

    for file in files:
        shutil.copy(hf_hub_download(repository, file), folder / Path(file).name)


def _minilm(folder: Path) -> None:
    _download("Xenova/all-MiniLM-L6-v2", folder, "onnx/model.onnx", *_TOKENIZER)


def _piper(folder: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    _download("rhasspy/piper-voices", folder, voice, f"{voice}.json")


def _flashrank(folder: Path) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification

    own = folder / "ms-marco-TinyBERT-L-2-v2"  # the name of its default model
    own.mkdir()
    _download("cross-encoder/ms-marco-MiniLM-L6-v2", own, "model.safetensors", *_TOKENIZER)
    network = AutoModelForSequenceClassification.from_pretrained(own, attn_implementation="eager")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        network.eval(),
        tuple(torch.ones(2, 8, dtype=torch.int64) for _ in names),
        own / "flashrank-TinyBERT-L-2-v2.onnx",
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        dynamo=False,
    )
    (own / "model.safetensors").unlink()


def _rembg(folder: Path) -> None:
    from torch import nn

    body = nn.Sequential(*_layers(3, 32, 64, 128), nn.Conv2d(128, 1, 1), nn.Sigmoid())
    network = nn.Sequential(body, nn.Upsample(scale_factor=8, mode="bilinear"))
    _export(network, (1, 3, 320, 320), folder / "u2net.onnx")


def _onnxtr(folder: Path) -> None:
    from torch import nn

    # PP-OCR's detector is a DBNet too. OnnxTR wants logits, from an image of a fixed size.
    workloads.fetch(["ppocr4_det"])
    detector = onnx.load(workloads.path_of("ppocr4_det"))
    next(n for n in reversed(detector.graph.node) if n.op_type == "Sigmoid").op_type = "Identity"
    for size in detector.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_value = 1024
    onnx.save(detector, folder / "detector.onnx")

    class Reader(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.features = nn.Sequential(*_layers(3, 64, 128))
            self.lstm = nn.LSTM(128 * 8, 128, 2, batch_first=True, bidirectional=True)
            self.classes = nn.Linear(256, 127, bias=False)

        def forward(self, x):
            columns = self.features(x).flatten(1, 2).transpose(1, 2)
            return 20 * self.classes(self.lstm(columns)[0])

    _export(Reader(), (1, 3, 32, 128), folder / "reader.onnx", {0: "batch"})


def _insightface(folder: Path) -> None:
    from torch import nn

    class Detector(nn.Module):
        """SCRFD's nine outputs: scores, boxes and landmarks, for two anchors at three strides."""

        def __init__(self) -> None:
            super().__init__()
            widths = [(3, 16, 32, 64), (64, 64), (64, 64)]
            self.levels = nn.ModuleList(nn.Sequential(*_layers(*w)) for w in widths)
            self.head = nn.Sequential(nn.Conv2d(64, 30, 3, padding=1), nn.BatchNorm2d(30))

        def forward(self, x):
            rows = []
            for level in self.levels:
                x = level(x)
                rows.append(self.head(x).permute(0, 2, 3, 1).reshape(-1, 15))
            scores = [(row[:, :1] - 3).sigmoid() for row in rows]
            boxes = [row[:, 1:5].abs() + 16 for row in rows]
            return (*scores, *boxes, *(row[:, 5:] for row in rows))

    _export(Detector(), (1, 3, 640, 640), folder / "detector.onnx", {2: "height", 3: "width"})
    for name, side, outputs in (("arcface", 112, 512), ("genderage", 96, 3), ("2d106", 192, 212)):
        last = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, outputs)]
        network = nn.Sequential(*_layers(3, 32, 64, 128, 256), *last)
        _export(network, (1, 3, side, side), folder / f"{name}.onnx", {0: "batch"})


def _layers(*widths: int) -> list:
    """Halve the image for each width after the first."""
    from torch import nn

    return [
        layer
        for before, after in itertools.pairwise(widths)
        for channels, stride in ((before, 2), (after, 1))
        for layer in (nn.Conv2d(channels, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU())
    ]


def calibrated(network, shape: tuple[int, ...]):
    """Set the batch norms from noise. Otherwise a random network's outputs ignore its input."""
    import torch

    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.reset_running_stats()
    with torch.no_grad():
        network.train()(2 * torch.rand(2, *shape[1:]) - 1)
    return network.eval()


def _export(network, shape: tuple[int, ...], path: Path, axes: dict | None = None) -> None:
    import torch

    torch.manual_seed(0)
    for layer in network.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    torch.onnx.export(
        calibrated(network, shape),
        (torch.zeros(shape),),
        path,
        input_names=["input"],
        dynamic_axes={"input": axes or {}},
        dynamo=False,
    )


MAKERS: dict[str, Callable[[Path], None]] = {
    "minilm": _minilm,
    "piper": _piper,
    "flashrank": _flashrank,
    "rembg": _rembg,
    "onnxtr": _onnxtr,
    "insightface": _insightface,
}
