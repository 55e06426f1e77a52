"""Random operators, of whose results only shape, type and range can be checked."""

import numpy as np

from tests.sweep.draw import recipe
from tests.sweep.judges import exact, within
from tests.sweep.values import among, between, is_float


@recipe("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def noise(d):
    shape = d.shape(1)
    d.set(shape=shape)
    is_float_input = not d.schema.inputs or is_float(d.data(shape).dtype)
    if not is_float_input or d.chance():
        d.set(dtype=d.dtype(d.schema.outputs[0].type_str))
    d.option("seed", 1.0, 7.0)
    if d.has("mean"):
        mean, scale = d.option("mean", -20.0, 30.0), d.option("scale", 0.125, 2.0)
        d.judge = within(mean - 7 * scale, mean + 7 * scale)
    else:
        d.judge = within(d.option("low", -2.0, 0.5), d.option("high", 0.75, 5.0))
    d.formula = lambda *_: np.zeros(shape)


@recipe("Bernoulli", exact)
def bernoulli(d):
    if d.chance():
        d.data(d.shape(), among(0, 1))
    else:
        d.data(d.shape(), between(0, 1))
        d.judge = within(0, 1)
    d.option("dtype", d.dtype("T2"))
    d.option("seed", 1.0, 7.0)
    d.formula = lambda x: x


@recipe("Multinomial")
def multinomial(d):
    d.judge = within(0, d.data(d.integers(2, 1, 4)).shape[1] - 1)
    d.option("dtype", d.dtype("T2"))
    d.option("sample_size", 1, 5)
    d.option("seed", 1.0, 7.0)


@recipe("Dropout", exact)
def dropout(d):
    d.data(d.shape(), between(0.5, 1))
    d.option("ratio", 0.0, 0.5)
    d.option("seed", 1, 7)
    d.maybe((), among(0, 0.5))
    d.maybe(())
    if d["training_mode"] and d["ratio"] != 0:
        d.judge = within(0, 2)
