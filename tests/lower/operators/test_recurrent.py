"""LSTM, GRU and RNN with all their options, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convolt
from tests.support.graphs import Graph

KINDS = {"LSTM": (4, 2, 3), "GRU": (3, 1, 2), "RNN": (1, 1, 1)}  # gates, states, activations
PARAMETERS = {
    "Relu": 0,
    "Tanh": 0,
    "Sigmoid": 0,
    "Softsign": 0,
    "Softplus": 0,
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "Elu": 1,
    "Affine": 2,
    "ScaledTanh": 2,
    "HardSigmoid": 2,
}


def layer(g, kind, *, steps=3, batch=7, hidden=21, lengths=None, extras=(), layout=0, **options):
    """Extras says which of the bias, the initial states and the peepholes are given."""
    gates, states, _ = KINDS[kind]
    count = 1 + (options.get("direction") == "bidirectional")

    def batched(*shape):
        values = g.random(*shape)
        return g.feed(values.swapaxes(0, 1) if layout else values)

    inputs = [
        batched(steps, batch, 5),
        g.random(count, gates * hidden, 5) / 4,
        g.random(count, gates * hidden, hidden) / hidden,
        g.random(count, 2 * gates * hidden) / 4 if "B" in extras else "",
        "" if lengths is None else g.feed(np.array(lengths, np.int32)),
        *(batched(count, batch, hidden) if name in extras else "" for name in "hc"[:states]),
    ]
    if kind == "LSTM" and "P" in extras:
        inputs.append(g.random(count, 3 * hidden) / 4)
    return g.ops(kind, 1 + states, *inputs, hidden_size=hidden, layout=layout, **options)


def with_parameters(names):
    options = {"activations": names}
    for needed, key in enumerate(("activation_alpha", "activation_beta"), 1):
        users = [name for name in names if PARAMETERS[name] >= needed]
        if users:
            options[key] = [0.1 * (needed + index) + 0.2 for index in range(len(users))]
    return options


@given(st.data(), st.sampled_from(list(KINDS)))
def test_options_together(data, kind):
    draw, g = data.draw, Graph()
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    batch, options = draw(st.sampled_from([1, 7])), {}
    if draw(st.booleans()):
        count = KINDS[kind][2] * (1 + (direction == "bidirectional"))
        names = st.lists(st.sampled_from(list(PARAMETERS)), min_size=count, max_size=count)
        options = with_parameters(draw(names))
    if draw(st.booleans()):
        options["clip"] = 0.6
    if kind != "RNN":
        options["input_forget" if kind == "LSTM" else "linear_before_reset"] = draw(st.booleans())
    outputs = layer(
        g,
        kind,
        batch=batch,
        hidden=draw(st.sampled_from([3, 16, 70])),
        lengths=g.rng.integers(0, 4, batch) if draw(st.booleans()) else None,
        extras=draw(st.sets(st.sampled_from("BhcP"))),
        direction=direction,
        **options,
    )
    g.check(*outputs)


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_activation(target, name):
    g = Graph()
    options = with_parameters(["Tanh", name])
    g.check(*layer(g, "RNN", direction="bidirectional", **options))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1, "clip": 0.4}),
        ("LSTM", {"activations": ["hardsigmoid", "elu", "leakyrelu"] * 2}),
        ("GRU", {"clip": 0.4, **with_parameters(["Elu", "Affine", "Relu", "HardSigmoid"])}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("RNN", {"clip": 0.4}),
    ],
)
def test_every_input_on_every_target(target, kind, options):
    g, lengths = Graph(), [3, 0, 1, 2, 3, 0, 3]
    g.check(*layer(g, kind, lengths=lengths, extras="BhcP", direction="bidirectional", **options))


@pytest.mark.parametrize("kind", KINDS)
def test_batch_first(kind):
    """ONNX Runtime has no such layout, so its results are rearranged."""
    options = {"extras": "BhcP", "direction": "bidirectional", "lengths": [3, 0, 1, 2, 3, 0, 3]}
    plain, g = Graph(), Graph()
    y, *states = plain.by_onnxruntime(*layer(plain, kind, **options))
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    g.check(*layer(g, kind, layout=1, **options), expected=expected)


@pytest.mark.parametrize("kept", range(3))
def test_omitted_outputs(kept):
    g = Graph()
    name = layer(g, "LSTM", extras="P")[kept]
    g.nodes[-1].output[:] = [""] * kept + [name]
    g.check(name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("steps", "batch"), [(3, 0), (0, 2)])
def test_nothing_to_do(kind, steps, batch):
    g = Graph()
    outputs = layer(g, kind, steps=steps, batch=batch, lengths=[0] * batch, extras="BhcP")
    shapes = [(steps, 1, batch, 21), *[(1, batch, 21)] * KINDS[kind][1]]
    g.check(*outputs, expected=[np.zeros(shape, np.float32) for shape in shapes])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": ["Sigmoid", "Gelu"]}, "among Affine.* got 'Gelu'"),
        ({"activations": ["Sigmoid"]}, "must have 2 names"),
        ({"clip": -1.0}, "clip must be positive"),
    ],
)
def test_bad_options_are_named(options, message):
    g = Graph()
    with pytest.raises(convolt.ConvoltError, match=f"GRU node .*{message}"):
        g.session(*layer(g, "GRU", **options))
