"""Sequences and optional values."""

from tests.sweep.draw import Value, recipe
from tests.sweep.judges import exact
from tests.sweep.placements import type_of
from tests.sweep.values import ANY, between, is_exotic


def element_type(d, parameter=""):
    """Draw a type that every operator on sequences takes."""
    return d.dtype(parameter, lambda dtype: not is_exotic(dtype))


def sequence(d, shapes, *fills):
    """Add a sequence as the next input, and return its length."""
    dtype = element_type(d)
    d.inputs.append(Value([d.array(shape, dtype, *fills or ANY) for shape in shapes], dtype))
    return len(shapes)


def _shapes(d, count):
    return [d.shape(0, 2) for _ in range(count)]


@recipe("SequenceEmpty", exact)
def empty(d):
    d.option("dtype", element_type(d, "S"))


@recipe("SequenceConstruct", exact)
def construct(d):
    for shape in _shapes(d, d.integer(1, 3)):
        d.data(shape, *ANY)


@recipe("SequenceLength", exact)
def length(d):
    sequence(d, _shapes(d, d.integer(0, 3)))


@recipe("SequenceAt SequenceErase", exact)
def at(d):
    count = sequence(d, _shapes(d, d.integer(1, 4)))
    d.maybe((), between(-count, count - 1))


@recipe("SequenceInsert", exact)
def insert(d):
    count = sequence(d, _shapes(d, d.integer(0, 3)))
    d.types["T"] = d.types["S"]
    d.data(d.shape(0, 2), *ANY)
    d.maybe((), between(-count, count))
    d.can_widen = False


@recipe("ConcatFromSequence", exact)
def concat(d):
    is_stacked = d.option("new_axis", 0, 1)
    shape = d.shape(1 - is_stacked, 3)
    axis = d.axis(len(shape) + is_stacked)
    ragged = [(*shape[:axis], d.count(), *shape[axis + 1 :]) for _ in range(d.integer(1, 3))]
    sequence(d, [shape] * len(ragged) if is_stacked else ragged)


@recipe("SplitToSequence", exact)
def split(d):
    x = d.data(d.shape(1, 3), *ANY)
    size = x.shape[d.axis(x.ndim)]
    if d.wants():
        first = d.integer(0, size)
        d.give(d.pick(d.integer(1, 3), [first, size - first]))
    d.flags("keepdims")


def _held(d):
    """Return a tensor or a sequence."""
    dtype = element_type(d)
    arrays = [d.array(shape, dtype, *ANY) for shape in _shapes(d, 2)]
    return Value(d.pick(arrays[0], arrays), dtype)


@recipe("Optional", exact)
def optional(d):
    value = _held(d)
    if d.wants():
        d.inputs.append(value)
    else:
        d.set(type=type_of(value))


@recipe("OptionalGetElement OptionalHasElement", exact)
def unwrap(d):
    value = _held(d)
    if d.op == "OptionalHasElement" and d.chance(0.3):
        d.inputs.append(Value(None, value.dtype, is_optional=True))
    elif d.wants(0.8):
        d.inputs.append(Value(value.data, value.dtype, is_optional=d.version < 18 or d.chance()))
