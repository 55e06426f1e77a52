"""`convolt verify` passes sound results of each kind of model, and fails corrupted ones."""

import numpy as np
import onnx
import pytest

import convolt
from convolt.bench.model_engines import open_onnxruntime
from convolt.bench.models import race_model
from convolt.cli import main
from convolt.graph import load
from convolt.testing import floats, ints
from convolt.verdicts import Judge, Kind, Witnesses, kind_of
from convolt.verdicts.kinds import QUANTISED
from convolt.verdicts.quantizers import with_nudged_quantizers
from tests.support.graphs import Graph


@pytest.fixture
def verify(capsys, tmp_path, monkeypatch):
    """Verify a model while a function alters convolt's results. Return the status and the text."""
    monkeypatch.chdir(tmp_path)
    run = convolt.InferenceSession.run

    def verify(g, alter=lambda *results: results, arguments="feeds.npz"):
        onnx.save(g.model(), "model.onnx")
        np.savez("feeds.npz", **g.feeds)
        monkeypatch.setattr("convolt.InferenceSession.run", lambda *given: alter(*run(*given)))
        with pytest.raises(SystemExit) as stop:
            main(["verify", "model.onnx", *arguments.split()])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return verify


def classifier(kind="float32"):
    g, dtype = Graph(), np.float16 if kind == "float16" else np.float32
    x = g.feed(g.random(1, 200).astype(dtype))
    for _ in range(4):
        if kind == "quantised":
            steps = g.op("QuantizeLinear", x, np.float32(0.05), np.uint8(128))
            x = g.op("DequantizeLinear", steps, np.float32(0.05), np.uint8(128))
        x = g.op("MatMul", x, g.weight(200, 200).astype(dtype))
    return g


def noisy(share):
    def alter(y):
        noise = np.random.default_rng(1).standard_normal(y.shape)
        return [(y + share * y.std() * noise).astype(y.dtype)]

    return alter


@pytest.mark.parametrize(
    ("kind", "fair", "rule"),
    [("float32", 2e-5, "contract"), ("float16", 1.5e-3, "spread"), ("quantised", 0.02, "spread")],
)
def test_each_arithmetic_has_its_bound(verify, kind, fair, rule):
    g = classifier(kind)
    status, text = verify(g, noisy(fair))
    assert (status, rule in text, "top-1 1/1, top-5" in text) == (0, True, True), text
    for alter in (
        noisy(10 * fair),
        lambda y: [y * 0],
        lambda y: [np.where(y == y.max(), 0, y)],
        lambda y: [np.where(y == y.max(), np.nan, y)],
        lambda y: [y.astype(np.float64)],
    ):
        status, text = verify(g, alter)
        assert (status, "FAILED" in text) == (1, True), text


def encoder(table):
    """Tokens through eight layers that are quantised as they run."""
    g = Graph()
    x = g.op("Gather", table, g.feed(np.arange(len(table))[None]))
    for _ in range(8):
        steps, scale, zero = g.ops("DynamicQuantizeLinear", 3, x)
        sums = g.op("MatMulInteger", steps, g.rng.integers(-64, 64, (96, 96), np.int8), zero)
        x = g.op("Mul", g.op("Cast", sums, to=1), g.op("Mul", scale, np.float32(1 / 360)))
    return g


@pytest.mark.parametrize("has_image", [False, True])
def test_roundings_may_fall_otherwise_after_tokens_too(verify, rng, has_image):
    table = rng.standard_normal((32, 96), np.float32)
    g, rounded_otherwise = (
        encoder(table),
        encoder(table * rng.normal(1, 1e-4, (32, 96)).astype("f")),
    )
    model = rounded_otherwise.model().SerializeToString()
    (sound,) = open_onnxruntime(model, {}, 1)(g.feeds)
    if has_image:
        g.outputs = [g.nodes[-1].output[0], g.op("Relu", g.input(1, 3, 4, 4))]
    status, text = verify(g, lambda y, *rest: [sound, *rest])
    assert (status, "quantised spread" in text) == (0, True), text
    for wrong in (*noisy(0.15)(sound), 1.15 * sound, sound[:, [1, 0, *range(2, 32)]]):
        assert verify(g, lambda y, *rest, wrong=wrong: [wrong, *rest])[0] == 1


def test_quantisers_that_a_nudged_input_reaches_are_not_nudged_again():
    model = classifier("quantised").model().SerializeToString()
    assert with_nudged_quantizers(model, frozenset({"x0"}), 0.01) is None
    assert with_nudged_quantizers(model, frozenset(), 0.01) is not None


def test_narrow_weights_alone_leave_a_model_float32():
    g = Graph()
    halves = g.op("Cast", g.random(4, 4).astype(np.float16), to=1)
    steps = g.op("DequantizeLinear", np.ones((4, 4), np.int8), np.float32(0.1))
    g.op("MatMul", g.op("MatMul", g.input(1, 4), halves), steps)
    assert kind_of(load(g.model().SerializeToString())) == Kind()


def test_tolerance_folders_and_top(verify, tmp_path):
    g = classifier()
    (tmp_path / "some").mkdir()
    for name in "ab":
        np.save(f"some/{name}.npy", g.random(1, 200))
    status, text = verify(g, noisy(1e-3), "some --tolerance 0.01 --top 3")
    assert status == 0
    assert all(words in text for words in ("a.npy", "b.npy", "tolerance of 0.01", "top-3 3/3"))
    assert verify(g, noisy(2e-5), "some --tolerance 1e-9")[0] == 1
    assert "--tolerance" in verify(g, arguments="--tolerance nan")[1]
    assert "top-1 0/1, top-5 0/5" in verify(g, lambda y: [-y])[1]


def test_a_few_labels_may_tie(verify):
    g = Graph()
    g.op("ArgMax", g.input(1, 3, 150, 150), axis=1)

    def flipped(count):
        return lambda y: [y + (np.arange(y.size) < count).reshape(y.shape)]

    assert verify(g, flipped(1))[0] == 0
    assert verify(g, flipped(100))[0] == 1


def detector(layout):
    """Of 20 boxes, the second and third nearly tie, and the ninth is just above the threshold."""
    g = Graph()
    numbers = floats(0.9, 0.8, 0.7999999, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5000001, *[0.1] * 11)
    fed = g.op("Reshape", g.feed(numbers[None]), ints(-1))
    ranked, order = g.ops("TopK", 2, fed, ints(20))
    is_kept = g.op("Greater", ranked, np.float32(0.5))
    scores, labels = (g.op("Compress", x, is_kept) for x in (ranked, order))
    boxes = g.op("Gather", g.rng.uniform(0, 640, (20, 4)).astype(np.float32), labels)
    g.outputs = [boxes, labels, scores]
    if layout == "one table":
        table = g.op("Concat", boxes, g.op("Unsqueeze", scores, ints(1)), axis=1)
        g.outputs = [g.op("Unsqueeze", table, ints(0))]
    if layout == "batched":
        g.outputs = [*(g.op("Unsqueeze", x, ints(0)) for x in g.outputs), g.op("Shape", scores)]
    return g


def picking(layout, *rows):
    def alter(*outputs):
        axis = int(layout != "separate")
        picked = [np.take(x, rows, axis) for x in outputs[:3]]
        return picked + [ints(len(rows))] * (layout == "batched")

    return alter


@pytest.mark.parametrize("layout", ["separate", "one table", "batched"])
def test_detectors_may_differ_at_near_ties_only(verify, layout):
    g = detector(layout)
    for rows in [(0, 2, 1, *range(3, 9)), range(8)]:
        status, text = verify(g, picking(layout, *rows))
        assert (status, "matched rows" in text) == (0, True), text
    for rows, problem in [
        (range(8, -1, -1), "not in the order"),
        (range(1, 9), "rows are missing"),
        (range(7), "rows are missing"),
        ((0, *range(9)), "match none"),
    ]:
        status, text = verify(g, picking(layout, *rows))
        assert (status, problem in text) == (1, True), text
    for index in range(len(g.outputs)):

        def shifted(*outputs, index=index):
            outputs[index].flat[min(4, outputs[index].size - 1)] += 3
            return outputs

        assert verify(g, shifted)[0] == 1, index


def test_a_peer_that_agrees_with_nothing_excuses_little(rng):
    def peer(feeds):
        return [rng.random((40, 4), np.float32)]

    judge = Judge(Kind(selected=frozenset({0})), Witnesses(peer))
    assert judge.verdicts({}, peer({}), peer({}))[0].problem


def test_unsteady_masks_do_not_excuse_a_wrong_box(rng):
    boxes = rng.uniform(0, 640, (8, 4))

    def peer(feeds):
        masks = np.ones((8, 3, 3))
        masks[0] = rng.random((3, 3))
        return [boxes, masks]

    def problem(shift):
        judge = Judge(Kind(selected=frozenset({0, 1})), Witnesses(peer))
        actual = [boxes + shift * np.eye(8, 4, -7), peer({})[1]]
        return judge.verdicts({}, actual, peer({}))[1].problem

    assert problem(0) is None
    assert problem(5)


def test_classes_among_the_floats_of_a_quantised_detector_must_be_equal(rng):
    table = np.column_stack([rng.uniform(0, 640, (8, 4)), np.arange(72, 80)]).astype(np.float32)
    judge = Judge(Kind(QUANTISED, selected=frozenset({0})), Witnesses(lambda feeds: [table]))
    moved = table[::-1] + floats(9, 0, 0, 0, 0)
    assert judge.verdicts({}, [moved], [table])[0].problem is None
    moved[3, 4] += 1
    assert judge.verdicts({}, [moved], [table])[0].problem


@pytest.mark.parametrize(("share", "is_consistent"), [(0.02, True), (0.2, False)])
def test_races_use_the_same_rules(share, is_consistent):
    def open_noisy(*given):
        run = open_onnxruntime(*given)
        return lambda feeds: noisy(share)(*run(feeds))

    g, engines = classifier("quantised"), {"onnxruntime": open_onnxruntime, "convolt": open_noisy}
    model = g.model().SerializeToString()
    _, result = race_model(model, [g.feeds], 1, engines, rounds=1, seconds=0, on_skip=print)
    assert (result.problem is None) == is_consistent


def test_sequences_are_compared_item_by_item():
    judge, items = Judge(Kind(), Witnesses(list)), [floats(1), floats(1, 2)]
    assert judge.verdicts({}, [items], [items])[0].problem is None
    assert judge.verdicts({}, [items], [[floats(1), floats(1, 3)]])[0].problem
