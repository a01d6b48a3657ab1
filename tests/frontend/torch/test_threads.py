"""Compiling and running on several threads at once."""

import copy
import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from torch import nn

import dojoc
from dojoc.frontend.torch import import_torch
from dojort.errors import ModelError
from tests.frontend.torch.support import Function, assert_close

SMALL = {"die.columns": 2, "die.rows": 2, "die.dead": []}
X = torch.linspace(-1, 1, 8).reshape(2, 4)


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def compiled(function):
    return torch.compile(function, backend="dojoc", options={"overrides": SMALL})


def test_compiles_at_once_leave_the_process_as_it_was(pool):
    def process():
        return sys.stderr, gc.get_threshold(), torch.inference_mode.__enter__, random.random, nn.Module.__call__

    def first_loss(_):
        step = dojoc.compile(module, (X,), train="sgd", loss="mse", overrides=SMALL)
        return step.run({"input": X.numpy(), "labels": np.zeros((2, 4), np.float32)})["loss"]

    module, before = nn.Linear(4, 4), process()
    assert_close(list(pool.map(first_loss, range(4))), [module(X).square().mean()] * 4)
    assert process() == before


def test_other_threads_work_as_usual_during_a_trace(pool, capsys):
    doubled = compiled(lambda x: x * 2)
    doubled(X)

    def elsewhere():
        print("from another thread", file=sys.stderr)
        with torch.inference_mode():
            is_inference = (X + 1).is_inference()
        with dojoc.capture() as programs:
            doubled(X)
        assert compiled(abs) is not abs
        return is_inference, type(random.random()), len(programs), nn.Linear(4, 3)(X).detach().numpy().shape

    def waiting(x):
        seen.put(pool.submit(elsewhere).result(60))
        return x.nonzero().item()

    seen = SimpleQueue()
    with pytest.raises(ModelError):
        import_torch(Function(waiting), (X,), for_training=True)
    assert seen.get_nowait() == (True, float, 1, (2, 3))
    assert "from another thread" in capsys.readouterr().err


def test_a_recurrent_layer_is_compiled_on_any_thread(pool):
    module = compiled(nn.GRU(4, 2))
    with dojoc.capture() as programs:
        pool.submit(torch.no_grad()(lambda: module(X))).result()
    assert sum(program.summary()["flops"] for program in programs) > 0


def test_steps_from_several_threads_all_count(pool):
    step = dojoc.compile(nn.Linear(4, 4), (X,), train="sgd", lr=0.1, loss="mse", overrides=SMALL)
    feeds, start = {"input": X.numpy(), "labels": np.ones((2, 4), np.float32)}, threading.Barrier(4)
    alone = copy.copy(step)

    def five_steps(_):
        start.wait()
        return [step.run(feeds)["loss"].item() for _ in range(5)]

    losses = [loss for part in pool.map(five_steps, range(4)) for loss in part]
    assert sorted(losses) == sorted(alone.run(feeds)["loss"].item() for _ in range(20))
    np.testing.assert_array_equal(step.state_dict()["weight"], alone.state_dict()["weight"])
