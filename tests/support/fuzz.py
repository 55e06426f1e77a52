"""Load and run mutated models, under a cap on memory and time.

    python -m tests.support.fuzz FIRST_SEED STOP

Each must run or raise a ConvoltError. Every buffer ends at a page that crashes on any access.
"""

import faulthandler
import os
import random
import resource
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import onnx

import convolt
from convolt.limits import check_memory
from convolt.plan import plan
from convolt.runtime import Blueprint, Buffer
from tests.cases import CASES, IN_KERNELS
from tests.lower.operators.test_operators import ON_IMAGES, SHAPE
from tests.support.graphs import Graph
from tests.support.guarded import fenced

NUMBERS = [0, 1, -1, 2, -2, 3, 5, 7, 64, 1000, -1000, 2**20, 2**31, 2**62, -(2**63), 2**63 - 1]
FRACTIONS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, np.inf, np.nan]
SECONDS_PER_MODEL = 60


def originals():
    models = [CASES[name]()[:2] for name in IN_KERNELS if "long" not in name]
    for build in ON_IMAGES.values():
        g = Graph(opset=21)
        models.append((g.model(build(g, g.last(g.input(*SHAPE)))), g.feeds))
    g = Graph()
    outputs = g.ops(
        "LSTM",
        3,
        g.input(3, 2, 5),
        g.weight(1, 24, 5),
        g.weight(1, 24, 6),
        g.random(1, 48),
        np.int32([3, 2]),
        g.input(1, 2, 6),
        hidden_size=6,
    )
    return [*models, (g.model(*outputs), g.feeds)]


def mutate_attribute(graph, dice):
    attribute = dice.choice(
        [a for node in graph.node for a in node.attribute] or [onnx.AttributeProto()]
    )
    if attribute.ints and dice.random() < 0.8:
        attribute.ints[dice.randrange(len(attribute.ints))] = dice.choice(NUMBERS)
    elif attribute.ints:
        attribute.ints.pop() if dice.random() < 0.5 else attribute.ints.append(1)
    elif attribute.type == attribute.INT:
        attribute.i = dice.choice(NUMBERS)
    elif attribute.type == attribute.FLOAT:
        attribute.f = dice.choice(FRACTIONS)
    elif attribute.type == attribute.STRING:
        attribute.s = dice.choice(
            [b"", b"\xff", b"VALID", b"cubic", b"tf_crop_and_resize", b"wrap"]
        )


def mutate_constant(graph, dice):
    tensor = dice.choice(graph.initializer or [onnx.numpy_helper.from_array(np.ones(1))])
    array = onnx.numpy_helper.to_array(tensor).copy()
    if array.size and dice.random() < 0.6:
        value = np.array(dice.choice(NUMBERS if array.dtype.kind == "i" else FRACTIONS))
        array.flat[dice.randrange(array.size)] = value.astype(array.dtype)
    else:
        array = dice.choice(reshapings(array, dice))
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def reshapings(array, dice):
    shape = list(array.shape or [1])
    shape[dice.randrange(len(shape))] = dice.choice([0, 1, 2, 5])
    return [
        np.resize(array, shape),
        np.resize(array, shape),
        array[None],
        array.ravel(),
        array.T,
        array.astype(np.int32),
    ]


def mutate_wiring(graph, dice):
    node = dice.choice(graph.node)
    names = [
        "",
        *(t.name for t in graph.initializer),
        *(name for n in graph.node for name in n.output),
    ]
    match dice.randrange(4):
        case 0:
            node.op_type = dice.choice(
                [
                    "Conv",
                    "ConvTranspose",
                    "Add",
                    "MatMul",
                    "Gather",
                    "Concat",
                    "Slice",
                    "Pad",
                    "Resize",
                    "Clip",
                    "Max",
                ]
            )
        case 1:
            node.input.append(dice.choice(names))
        case _ if node.input:
            node.input[dice.randrange(len(node.input))] = dice.choice(names)


def mutant(seed, models):
    dice = random.Random(seed)
    original, feeds = dice.choice(models)
    model, feeds = onnx.load_from_string(original.SerializeToString()), dict(feeds)
    for _ in range(dice.choice([1, 1, 2])):
        dice.choice([mutate_attribute, mutate_constant, mutate_wiring])(model.graph, dice)
    if dice.random() < 0.5:
        # Without declared shapes, onnx catches little, so the planner's own checks are tested.
        for declared in model.graph.input:
            declared.type.tensor_type.ClearField("shape")
        if dice.random() < 0.5:
            name = dice.choice(list(feeds))
            feeds[name] = dice.choice(reshapings(feeds[name], dice))
    data = bytearray(model.SerializeToString())
    if dice.random() < 0.15:
        data[dice.choice([1, -1]) * dice.randrange(min(300, len(data)))] = dice.randrange(256)
    return bytes(data), feeds


def fence_every_buffer():
    """Give each buffer of a blueprint its own memory between inaccessible pages."""
    lay_out = Blueprint.of

    def lay_out_fenced(calls, ports, *options, **keywords):
        check_memory("the plan", lay_out(calls, ports, *options).arena_bytes)
        inner = {buffer for call in calls for _, buffer in call.buffers} - set(ports)
        moved = {buffer: fenced_buffer(buffer) for buffer in inner}
        calls = [
            call._replace(buffers=[(at, moved.get(b, b)) for at, b in call.buffers])
            for call in calls
        ]
        return lay_out(calls, ports, *options, **keywords)

    Blueprint.of = staticmethod(lay_out_fenced)
    plan.new_result = lambda shape, dtype: fenced(np.empty(shape, dtype))


def fenced_buffer(buffer):
    contents = buffer.contents() if buffer.is_constant else np.zeros(buffer.nbytes, np.uint8)
    return Buffer(buffer.nbytes, fenced(contents)) if contents.flags.c_contiguous else buffer


def main(first, stop):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    os.environ["CONVOLT_MAX_MEMORY"] = str(2**26)
    resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
    models, tally = originals(), Counter()
    fence_every_buffer()
    for seed in range(first, stop):
        data, feeds = mutant(seed, models)
        print(seed, end="\r", file=sys.stderr)
        faulthandler.dump_traceback_later(SECONDS_PER_MODEL, exit=True)
        try:
            convolt.InferenceSession(data, threads=2).run(
                None, {name: fenced(x) for name, x in feeds.items()}
            )
            tally["ran"] += 1
        except convolt.ConvoltError:
            tally["refused"] += 1
        except Exception as error:
            place = [
                frame
                for frame in traceback.extract_tb(error.__traceback__)
                if "convolt" in frame.filename
            ][-1]
            print(f"{place.filename}:{place.lineno} {error!r:.100} (seed {seed})")
            tally["unclear"] += 1
    print(dict(tally))
    return tally["unclear"] > 0 or tally["ran"] < (stop - first) // 10


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
