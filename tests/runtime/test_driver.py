"""Every task is done once, wherever the caller pauses and whoever helps."""

import numpy as np
import pytest

from convolt.codegen import INT64, current_target
from convolt.runtime import Kernel, Setup, Tensor, Work, run_once


@Kernel
def _count(k, /, *, counts):
    for (task,) in k.tasks(counts.shape[0]):
        counts.at(task).fetch_add(1)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("tasks", [0, 1, 3, 10_002, 20_004])
def test_each_task_runs_once(threads, tasks):
    # At this cost the caller pauses after 10,000 tasks, with too few left to be worth help.
    counts = np.zeros(tasks, INT64)
    work = Work(tasks, 9_999.5 * tasks)
    call = _count.call(Setup(current_target()), work, counts=Tensor.wrap(counts))
    run_once(call, call, threads=threads)
    assert (counts == 2).all()
