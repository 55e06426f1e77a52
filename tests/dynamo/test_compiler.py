"""`torch.compile(backend="convolt")` against eager PyTorch."""

import copy
import gc
import itertools
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

from convolt.dynamo import Leftover, explain, runner, watch
from convolt.errors import ModelError
from convolt.runtime import workers


def compiled(model, **keywords):
    return torch.compile(model, backend="convolt", **keywords)


def block():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()).eval()


class Around(nn.Module):
    """A function of a block and an image."""

    def __init__(self, function):
        super().__init__()
        self.block, self.function = block(), function

    def forward(self, x):
        return self.function(self.block, x)


def image(*shape):
    return torch.randn(shape or (2, 3, 8, 8))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tensors_cross_without_copies_on_pytorchs_threads(layout, monkeypatch):
    crossed = []

    class Watched(runner.InferenceSession):
        def run(self, names, feeds):
            results = super().run(names, feeds)
            crossed.extend((*feeds.values(), *results))
            return results

    monkeypatch.setattr(runner, "InferenceSession", Watched)
    monkeypatch.setattr(workers._Pool, "wake", lambda *_: pytest.fail("woke convolt's workers"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, x = block(), image().contiguous(memory_format=layout)
    y = compiled(model)(x)
    assert_close(y, model(x), check_stride=True)
    assert [(a.ctypes.data, a.flags.c_contiguous) for a in crossed] == [
        (t.data_ptr(), True) for t in (x, y)
    ]


def test_sizes_replan_one_session(sessions):
    def shuffled(block, x):
        y = block(x)
        n, c, h, w = y.shape
        y = y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)
        small = F.interpolate(F.max_pool2d(y, 2), scale_factor=2)
        return F.interpolate(small, (h, w), mode="bilinear").flatten(2).mT + 1, h * w

    model = Around(shuffled)
    counters.clear()
    fast = compiled(model, dynamic=True)
    for shape in ((2, 3, 8, 10), (4, 3, 13, 7), (5, 3, 6, 6)):
        x = image(*shape)
        assert_close(fast(x), model(x))
    assert (sessions, counters["stats"]["unique_graphs"]) == ([3], 1)


def test_sizes_pass_between_regions(sessions):
    def twice(block, x):
        y = block(x)[:, :3, 1:]
        height = y.shape[2]
        rows = y.flatten(2).cumsum(2)
        return block(rows.view(2, 3, height, -1)) / height

    model, fast = (m := Around(twice)), compiled(m, dynamic=True)
    for shape in ((2, 3, 8, 10), (2, 3, 13, 7)):
        x = image(*shape)
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    assert sessions == [2, 2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_that_is_spelled_out_becomes_one_step(dynamic, monkeypatch):
    steps = []

    class Traced(runner.InferenceSession):
        def run(self, names, feeds):
            steps.extend(step.algorithm for step in self.trace(feeds).steps)
            return super().run(names, feeds)

    def attention(q, k, v, bias):
        mixed = ((q * 0.3) @ k.mT + bias).softmax(-1) @ v
        # This stack is not parted as it was joined.
        return -mixed, torch.bmm(q.view(6, 5, 8), v.view(6, 8, 7)).view(3, 2, 5, 7) + 1

    monkeypatch.setattr(runner, "InferenceSession", Traced)
    tensors = image(2, 3, 5, 8), image(2, 1, 7, 8), image(2, 3, 7, 8), image(3, 5, 7)
    assert_close(compiled(attention, dynamic=dynamic)(*tensors), attention(*tensors))
    assert "attention" in steps


def step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


def recalibrate(model):
    model.train()(image() + 3)
    model.eval()


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "one element through data": lambda m: m[0].weight.data[1, 1, 1].fill_(5),
    "through numpy": lambda m: m[1].bias.detach().numpy().fill(2),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight.flip(2)),
    "new parameter": lambda m: setattr(m[1], "weight", nn.Parameter(torch.rand(4))),
    "load_state_dict": lambda m: m.load_state_dict(block().state_dict()),
    "fused optimiser": step,
    "statistics": recalibrate,
    "after sharing": lambda m: m.share_memory()[1].running_var.data.add_(1),
}


def test_changed_weights_are_noticed(sessions, monkeypatch):
    monkeypatch.setattr(runner, "_CALLS_THAT_REPAY_PACKING", 1)
    model, x = block(), image()
    fast = compiled(model)
    before = fast(x)
    for name, change in [*CHANGES.items(), ("shared", CHANGES["one element through data"])]:
        model[0].weight.data[1, 1, 1, 0] += name == "shared"
        change(model)
        after = fast(x)
        assert_close((after, fast(x)), (model(x),) * 2, rtol=1e-4, atol=1e-4, msg=name)
        assert name == "shared" or not torch.equal(after, before), name
        before = after
    assert sessions[1 : len(CHANGES)] == [2] * (len(CHANGES) - 1)


VIEWS = {
    "numpy": lambda m: m[0].weight.detach().numpy()[1],
    "numpy of a buffer": lambda m: np.asarray(m[1].running_mean),
    "dlpack": lambda m: np.from_dlpack(m[0].weight.detach()),
    "dlpack of a buffer": lambda m: np.from_dlpack(m[1].running_mean),
    "data": lambda m: m[0].weight.data,
    "state_dict": lambda m: m.state_dict()["1.bias"],
}


def test_writes_through_earlier_views_are_noticed(monkeypatch):
    monkeypatch.setattr(runner, "_CALLS_THAT_REPAY_PACKING", 0)
    for (name, view_of), calls_before in itertools.product(VIEWS.items(), (0, 1)):
        model, x = block(), image()
        fast, twin = compiled(model), copy.deepcopy(model)
        for _ in range(calls_before):
            fast(x)
        view = view_of(model)
        fast(x)
        view += 1
        view_of(twin)[...] += 1
        assert_close(fast(x), twin(x), rtol=1e-4, atol=1e-4, msg=name)


def test_weights_are_read_only_while_a_view_holds_them(monkeypatch):
    sizes, digest = [], watch.xxhash.xxh3_128_intdigest
    hashing = SimpleNamespace(xxh3_128_intdigest=lambda x: sizes.append(len(x)) or digest(x))
    monkeypatch.setattr(watch, "xxhash", hashing)
    model, x = block(), image()
    fast, view = compiled(model), model[0].bias.detach().numpy()
    fast(x)
    sizes.clear()
    fast(x), fast(x)
    view += 1
    del view
    y, *_ = fast(x), fast(x), fast(x)
    assert sizes == [model[0].bias.nbytes] * 3
    assert_close(y, model(x))


def test_a_change_is_noticed_by_every_graph_that_reads_the_weight():
    model, x, other = block(), image(), image(1, 3, 5, 5)
    fast = compiled(model, dynamic=False)
    fast(x), fast(other)
    model[0].bias.data.add_(1)
    for _ in range(2):
        assert_close((fast(x), fast(other)), (model(x), model(other)))


def test_reading_weights_does_not_pack_them_again(sessions):
    model, x = block(), image()
    fast = compiled(model)
    fast(x)
    model[0].weight.data_ptr(), copy.deepcopy(model), model(x)
    fast(x)
    assert sessions == [2]


def test_weights_that_keep_changing_are_seldom_packed(sessions):
    model, x = block(), image()
    fast = compiled(model)
    for _ in range(12):
        model[0].bias.add_(0.1)
        assert_close(fast(x), model(x))
    assert sessions == [1]
    fast(x)
    assert sessions == [1, 1]


def test_models_of_one_class_keep_their_own_sessions_while_they_live(monkeypatch):
    alive = weakref.WeakSet()

    class Tracked(runner.InferenceSession):
        def run(self, *arguments):
            alive.add(self)
            return super().run(*arguments)

    monkeypatch.setattr(runner, "InferenceSession", Tracked)
    first, second, x = block(), block(), image()
    for model in (first, second, first, second):
        assert_close(compiled(model)(x), model(x))
    assert len(alive) == 2
    del model, second
    gc.collect()
    assert len(alive) == 1


def test_mutation_and_aliasing(sessions):
    def function(block, x):
        x[:, 0] += 1
        block[1].running_mean.add_(0.5)
        y = block(x)
        y[:, 1].neg_()
        z = block[0](x)
        return x[1], y, z, z[:, 2:].mT, block[0].bias

    model, x = Around(function), image()
    twin, twin_x, fast = copy.deepcopy(model), x.clone(), compiled(model)
    for _ in range(2):
        ours, theirs = fast(x), twin(twin_x)
        for results in (ours, theirs):
            results[0].mul_(2), results[3].zero_(), results[4].add_(1)
        assert_close((ours, x, model.state_dict()), (theirs, twin_x, twin.state_dict()))
    assert sessions


def test_training_mode_without_gradients():
    model = nn.Sequential(block(), nn.Dropout(), nn.Conv2d(4, 2, 1)).train()
    twin, x, results = copy.deepcopy(model), image(), []
    for function in (compiled(model), twin):
        torch.manual_seed(1)
        results.append([function(x), function(x)])
    assert_close((results[0], model.state_dict()), (results[1], twin.state_dict()))


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_autocast_stays_in_pytorch(needs_gradients, sessions):
    model, x = block(), image()
    with torch.set_grad_enabled(needs_gradients), torch.autocast("cpu"):
        y = compiled(model)(x)
        assert_close(y, model(x), rtol=0, atol=0)
    assert (y.dtype, sessions) == (torch.bfloat16, [])


def test_inference_mode(sessions):
    with torch.inference_mode():
        model, x = block(), image()
        fast = compiled(model)
        fast(x)
        model[0].weight.neg_()
        assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert sessions == [1, 1]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_use_convolts_operators(layout):
    model = Around(lambda block, x: F.interpolate(block(x), scale_factor=2, mode="bilinear"))
    model.train().to(memory_format=layout)
    twin, x = copy.deepcopy(model), image()
    with torch.enable_grad():
        ours, theirs = compiled(model)(x), twin(x)
        for y in (ours, theirs):
            y.sin().sum().backward()
    assert_close(ours, theirs, check_stride=True)
    for one, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(one.grad, other.grad, rtol=1e-4, atol=1e-3)
    assert_close(model.state_dict(), twin.state_dict())
    names, node = [], ours.grad_fn
    while node is not None:
        names.append(node.name())
        node = node.next_functions[0][0]
    assert names[::3] == ["Convolt_interpolateBackward", "Convolt_convBackward"]


def test_transforms_inside_the_graph():
    model, x = Around(lambda block, x: F.interpolate(block(x), scale_factor=2)), image()
    for function in (
        torch.func.grad(lambda x: model(x).sum()),
        torch.vmap(lambda x: model(x[None])),
    ):
        assert_close(compiled(function)(x), function(x))


def test_explain_lists_what_runs_in_pytorch(sessions):
    model = Around(lambda block, x: block(block(x)[:, :3].cumsum(1)).sort()[0] + 1)
    assert explain(model, image()) == [
        Leftover("cumsum", "aten.cumsum.default", "the engine does not take this operator"),
        Leftover("sort", "aten.sort.default", "the engine does not take this operator"),
        Leftover("add", "aten.add.Tensor", "no convolution or product is next to it"),
    ]
    assert sessions == [1, 1]


def test_a_region_that_the_engine_refuses_runs_in_pytorch(monkeypatch):
    def refuse(*_, **__):
        raise ModelError("too many nodes")

    monkeypatch.setattr(runner, "InferenceSession", refuse)
    model, x = block(), image()
    assert torch.equal(compiled(model)(x), model(x))
    assert explain(model, x) == [Leftover("a region", "all", "too many nodes")]


def test_options_reach_the_session(monkeypatch):
    given = []

    class Accepting(runner.InferenceSession):
        def __init__(self, *arguments, precision, **keywords):
            given.append(precision)
            super().__init__(*arguments, **keywords)

    monkeypatch.setattr(runner, "InferenceSession", Accepting)
    compiled(block(), options={"precision": "fast"})(image())
    assert given == ["fast"]
    with pytest.raises(RuntimeError, match="unknown option 'speed'"):
        compiled(block(), options={"speed": 1})(image())
