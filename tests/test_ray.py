import os

import numpy as np
import pytest
import ray

import convolt
from convolt.ray import Predictor
from tests.support.graphs import parsed

MODEL = parsed("g (float[N, 3] x) => (y) { y = Add(x, x) }")


@pytest.fixture
def local_ray(monkeypatch, tmp_path):
    # Without this file Ray probes the clouds' metadata addresses, even with reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        object_store_memory=2**27,
        _node_ip_address="127.0.0.1",
    )
    yield
    ray.shutdown()


def test_map_batches_survives_a_killed_worker(local_ray, tmp_path):
    class Mortal(Predictor):
        def __call__(self, batch):
            if 40 in batch["id"] and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), 9)
            return super().__call__(batch) | {
                "threads": np.full(len(batch["id"]), self.session.threads)
            }

    rows = ray.data.range(64, override_num_blocks=8).map(
        lambda row: row | {"pixels": np.full(3, row["id"], np.float32)}
    )
    options = {"fn_constructor_args": [MODEL], "fn_constructor_kwargs": {"inputs": {"x": "pixels"}}}
    results = rows.map_batches(
        Mortal, batch_size=8, num_cpus=3, compute=ray.data.ActorPoolStrategy(size=1), **options
    ).take_all()
    assert (tmp_path / "died").exists()
    assert sorted((row["id"], row["y"][0], row["threads"]) for row in results) == [
        (i, 2 * i, 3) for i in range(64)
    ]


def test_a_model_with_a_fixed_batch_takes_any_number_of_rows():
    predict = Predictor(parsed("g (float[1, 3] x) => (y) { y = Add(x, x) }"))
    assert predict({"x": np.ones((5, 3), np.float32)})["y"].tolist() == [[2] * 3] * 5
    with pytest.raises(convolt.InputError, match="no column 'x'"):
        predict({"image": np.ones((5, 3))})


def ragged(*arrays):
    return np.fromiter((np.asarray(x, np.float32) for x in arrays), object)


def test_rows_whose_outputs_differ_in_size():
    predict = Predictor(
        parsed("g (float[N, W] x) => (y, z) { y = Add(x, x)  z = ReduceSum<keepdims = 0>(x) }")
    )
    results = predict({"x": ragged([1], [2, 3])})
    assert [row.tolist() for row in results["y"]] == [[2], [4, 6]]
    assert results["z"].tolist() == [1, 5]


@pytest.mark.parametrize(
    "rows", [[[1, 0, 1], [0, 0, 0]], [[1, 1, 0], [0, 1, 1]], [[0, 1, 0], [1, 1, 1]]]
)
def test_outputs_without_a_batch_stay_with_their_rows(rows):
    predict = Predictor(parsed("g (float[1, 3] x) => (y) { a = NonZero(x)  y = Transpose(a) }"))
    found = predict({"x": np.float32(rows), "id": np.arange(2)})["y"]
    assert [y[:, 1].tolist() for y in found] == [np.flatnonzero(row).tolist() for row in rows]
