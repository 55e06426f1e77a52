"""Matrix products, normalisations, recurrent layers and losses."""

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.values import between, is_float, large, normal, positive

_EPSILONS = (1e-5, 1e-2, 0.5)


def matmul_shapes(d, vectors=True):
    batch, rows, depth, columns = d.shape(0, 2), d.pick(d.size(), d.count()), d.size(), d.size()
    depth = d.pick(depth, depth, d.count())
    left, right = (*d.broadcastable(batch), rows, depth), (*d.broadcastable(batch), depth, columns)
    return [(depth,) if vectors and d.chance(0.15) else shape for shape in (left, right)]


@recipe("MatMul")
def matmul(d):
    left, right = matmul_shapes(d)
    d.data(left, normal, large)
    d.data(right)


@recipe("Gemm")
def gemm(d):
    rows, depth, columns = (d.pick(d.size(), d.count()) for _ in range(3))
    d.data((depth, rows) if d.option("transA", 0, 1) else (rows, depth))
    d.data((columns, depth) if d.option("transB", 0, 1) else (depth, columns))
    d.maybe(d.broadcastable((rows, columns)))
    for name in ("alpha", "beta"):
        d.option(name, 0.0, 1.0, 2.0, -0.5 if is_float(d.x.dtype) else 3.0)


@recipe("GroupedMatMul")
def grouped_matmul(d):
    rows, groups, depth, columns = d.count(), d.integer(1, 3), d.size(), d.size()
    d.data((rows, depth))
    d.data((groups, columns, depth) if d.option("transB", 0, 1) else (groups, depth, columns))
    d.data((rows, d.integer(1, 3)), between(0, groups - 1))
    d.maybe((groups, columns))


@recipe("Einsum")
def einsum(d):
    equation = d.pick(
        *("ij,jk->ik", "ij,jk", "bij, bkj -> bik", "i,i", "i,j->ji", "ij->", "ji", "ii->i", "ii"),
        *("...ij,...jk->...ik", "...ii->...i", "i...->...", "ij,jk,kl->li", ",i->i", "Ba,aC"),
    )
    sizes = {letter: (d.pick(d.integer(1, 3), d.count()),) for letter in "abijklBC"}
    sizes["."] = d.shape(0, 2)
    fill = between(0, 1) if d.dtype().itemsize == 1 else normal
    for term in equation.replace(" ", "").replace("...", ".").partition("->")[0].split(","):
        d.data(sum((sizes[letter] for letter in term), ()), fill)
    d.set(equation=equation)


@recipe("Det")
def determinant(d):
    size = d.integer(1, 4)
    d.data((*d.shape(0, 2), size, size))


def _image(d, channels, lowest_rank=3):
    return d.data((d.count(), channels, *d.integers(d.integer(lowest_rank, 5) - 2, 2, 4)))


@recipe("BatchNormalization")
def batch_normalization(d):
    is_training = d.option("training_mode", 0, 0, 1)
    d.is_empty &= not is_training
    x = _image(d, d.size(), 3 if is_training else 2)
    shape = x.shape[1:] if d.option("spatial", 0, 1) == 0 else x.shape[1:2]
    for fill in (normal, normal, normal, positive):
        d.data(shape, fill)
    d.option("epsilon", *_EPSILONS)
    d.option("momentum", 0.5, 0.99)
    d.outputs = [True] * (3 if is_training else 1)


@recipe("InstanceNormalization GroupNormalization")
def group_normalization(d):
    groups = d.option("num_groups", 1, 2, 3) or 1
    channels = _image(d, groups * d.size()).shape[1]
    for _ in range(2):
        d.data([groups if d.version == 18 else channels])
    d.option("epsilon", *_EPSILONS)
    d.option("stash_type", np.dtype(np.float32), np.dtype(np.float64))


@recipe("LayerNormalization RMSNormalization")
def layer_normalization(d):
    shape = list(d.shape(1))
    axis = d.axis(len(shape))
    shape[axis:] = [size or 2 for size in shape[axis:]]
    d.types["V"] = d.data(shape).dtype
    scale = d.pick(shape[axis:], shape[axis:], d.broadcastable(shape))
    d.data(scale)
    d.maybe(scale)
    d.option("epsilon", *_EPSILONS)
    d.option("stash_type", np.dtype(np.float32))


@recipe("MeanVarianceNormalization")
def mean_variance_normalization(d):
    x = d.data(d.integers(4, 3, 5))
    d.option("axes", d.axes(x.ndim, fewest=2))
    d.option("epsilon", *_EPSILONS)


@recipe("LRN")
def local_response_normalization(d):
    d.data((d.count(), d.size(), *d.integers(d.pick(2, 2, 2, 1, 3), 1, 4)))
    size = d.option("size", 1, 2, 3, 4, 5)
    d.option("alpha", 0.1, 2.0)
    d.option("beta", 0.5, 1.0)
    d.option("bias", 0.5, 2.0)

    def formula(x):
        squares = np.square(x.astype(np.float64))
        sums = [
            squares[:, max(0, channel - (size - 1) // 2) : channel + size // 2 + 1].sum(1)
            for channel in range(x.shape[1])
        ]
        return x / (d["bias"] + d["alpha"] / size * np.stack(sums, 1)) ** d["beta"]

    if size % 2 == 0 or d.x.ndim != 4:
        d.formula = formula


# How many of alpha and beta each takes.
_ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0}
_ACTIVATIONS |= {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1}
_ACTIVATIONS |= {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


@recipe("RNN GRU LSTM")
def recurrent(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.op]
    steps, batch, width, hidden = d.integer(1, 4), d.count(), d.size(), d.size()
    ways = 1 + (d.option("direction", "forward", "reverse", "bidirectional") == "bidirectional")
    is_batch_first = d.option("layout", 0, 1)
    d.restated = {"layout": 0} if is_batch_first else {}  # the oracle swaps the axes to match
    small = between(-0.4, 0.4)
    d.data((batch, steps, width) if is_batch_first else (steps, batch, width))
    d.data((ways, gates * hidden, width), small)
    d.data((ways, gates * hidden, hidden), small)
    d.maybe((ways, 2 * gates * hidden), small)
    d.maybe([batch], between(1, steps), between(0, steps))
    for _ in ("initial_h", "initial_c"):
        d.maybe((batch, ways, hidden) if is_batch_first else (ways, batch, hidden))
    d.maybe((ways, 3 * hidden), small)
    d.set(hidden_size=hidden)
    d.flags("linear_before_reset")
    if d.chance(0.3):
        d.set(clip=d.pick(0.3, 2.0))
    if d.chance(0.3):
        d.flags("input_forget")
    if d.chance(0.4):
        names = [d.pick(*_ACTIVATIONS) for _ in range(ways * functions)]
        d.set(activations=names)
        for rank, name in enumerate(("activation_alpha", "activation_beta")):
            if values := [d.pick(0.25, 0.5, 0.75) for n in names if _ACTIVATIONS[n] > rank]:
                d.set(**{name: values})


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d):
    x = d.data((d.integer(1, 4), d.size(), *d.integers(d.integer(0, 2), 1, 3)))
    classes = x.shape[1]
    labels = d.rng.integers(0, classes, x.shape[:1] + x.shape[2:])
    if (ignored := d.option("ignore_index", 0, -1, -100, classes)) is not None:
        labels[d.rng.random(labels.shape) < 0.3] = ignored
    d.give(labels)
    d.maybe([classes], positive)
    d.option("reduction", "none", "sum", "mean")
