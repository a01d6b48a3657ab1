"""What `forward` keeps in Python, or draws there, is compiled rightly or refused by name."""

import functools
import itertools
import random
import time
from collections import Counter
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.tensors import to_numpy
from dojoc.ir.interpret import interpret
from dojort.errors import ModelError
from tests.frontend.torch.support import assert_close

X = torch.tensor([1.0, 2.0, 3.0])
STEP = 0


class Keeping(nn.Module):
    shared = 0

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def scaled_by_count(self, x):
    self.n += 1
    return x * self.n


def warming_up(self, x):
    self.n += 1
    return x if self.n < 1000 else -x


def only_counting(self, x):
    self.n += 1
    self.stats["calls"] += 1
    return x * 2


def counting_in_the_class(self, x):
    Keeping.shared += 1
    return x * Keeping.shared


def advance():
    global STEP
    STEP += 1
    return STEP


def counting_in_a_closure():
    count = 0

    def step(_, x):
        nonlocal count
        count += 1
        return x + count

    return step


def counting_in_an_object(self, x):
    self.schedule.rate *= 0.5
    return x * self.schedule.rate


def counting_in_an_array(self, x):
    self.counts[0] += 1
    return x * float(self.counts[0])


def first_call_differs(self, x):
    first, self.is_first = self.is_first, False
    return x * 0 if first else x


def recurrent(self, x):
    self.hidden = x if self.hidden is None else self.hidden + x
    return self.hidden


def remembering_the_first_input(self, x):
    if not hasattr(self, "origin"):
        self.origin = x.clone()
    return x - self.origin


def filling_a_lazy_cache(self, x, shape=(3,)):
    if self.total is None:
        self.total = torch.zeros(shape)
    self.total.add_(1)
    return x * self.total


def drawing_once(self, x):
    if self.noise is None:
        self.noise = torch.rand(3)
    return x + self.noise


def averaging_history(self, x):
    self.history.append(x)
    return torch.stack(self.history).mean(0)


def logging(self, x):
    start = time.perf_counter()
    self.last = y = x * 2
    self.history.append(y)
    self.log = f"{(time.perf_counter() - start) * 1e3:.1f} ms"
    return y


def caching_a_table(self, x):
    if self.length != len(x):
        self.length, self.table = len(x), torch.arange(len(x)).cos() * self.scale
    self.last = x
    return x * self.table


def seeded(_, x):
    random.seed(3)
    return x * random.random()


def dropping_layers(self, x):
    return x if random.uniform(0, 1) < self.rate or not np.random.random() > self.rate else x + 1


def swallowing_errors(_, x):
    try:
        return x * float(random.random())
    except Exception:
        return x


def with_a_late_buffer(self, x):
    if not hasattr(self, "origin"):
        self.register_buffer("origin", x.clone())
    return x - self.origin


def replacing_a_parameter(self, x):
    self.gain = nn.Parameter(self.gain + 1)
    return x * self.gain


def replacing_a_buffer(self, x):
    self.total = self.total + x
    return self.total * 2


def refilling_a_list(self, x):
    self.parts.clear()
    self.parts.extend([x, x * x])
    return torch.stack(self.parts)


@functools.cache
def ramp(length):
    return torch.arange(length)


REFUSED = {
    "late buffer": (lambda: Keeping(with_a_late_buffer), "creates self.origin"),
    "new parameter": (lambda: Keeping(replacing_a_parameter, gain=nn.Parameter(X.clone())), "creates self.gain"),
    "SciPy": (lambda: Keeping(lambda _, x: x * float(scipy.stats.norm.rvs())), "NumPy's random numbers"),
    "date": (lambda: Keeping(lambda _, x: x * datetime.now().timestamp()), "datetime"),
    "a factor": (lambda: Keeping(scaled_by_count, n=0), "self.n"),
    "a late branch": (lambda: Keeping(warming_up, n=0), "self.n"),
    "in a layer": (lambda: nn.Sequential(Keeping(scaled_by_count, n=0)), r"self\.0\.n"),
    "class": (lambda: Keeping(counting_in_the_class), "Keeping.shared"),
    "global": (lambda: Keeping(lambda _, x: x * advance()), "STEP"),
    "closure": (lambda: Keeping(counting_in_a_closure()), "count"),
    "object": (lambda: Keeping(counting_in_an_object, schedule=SimpleNamespace(rate=1.0)), "self.schedule.rate"),
    "array": (lambda: Keeping(counting_in_an_array, counts=np.zeros(1)), "self.counts"),
    "iterator": (lambda: Keeping(lambda self, x: x * next(self.signs), signs=itertools.cycle([1, -1])), "self.signs"),
    "flag": (lambda: Keeping(first_call_differs, is_first=True), "self.is_first"),
    "hidden state": (lambda: Keeping(recurrent, hidden=None), "self.hidden"),
    "new attribute": (lambda: Keeping(remembering_the_first_input), "self.origin"),
    "lazy state": (lambda: Keeping(filling_a_lazy_cache, total=None), "self.total"),
    "lazy count": (lambda: Keeping(lambda self, x: filling_a_lazy_cache(self, x, ()), total=None), "self.total"),
    "lazy noise": (lambda: Keeping(drawing_once, noise=None), "self.noise"),
    "list": (lambda: Keeping(averaging_history, history=[]), "self.history"),
    "layer drop": (lambda: Keeping(dropping_layers, rate=0.001), r"random.uniform\(\)"),
    "choice": (lambda: Keeping(lambda _, x: x.roll(random.choice([0, 1]))), r"random.choice\(\)"),
    "NumPy": (lambda: Keeping(lambda _, x: x + torch.from_numpy(np.random.randn(3))), r"numpy.random.randn\(\)"),
    "mixup": (lambda: Keeping(lambda _, x: x * np.random.beta(1, 1)), r"numpy.random.beta\(\)"),
    "own generator": (lambda: Keeping(lambda self, x: x * self.rng.random(), rng=np.random.default_rng(0)), "self.rng"),
    "imported draw": (lambda: Keeping(lambda self, x: x * self.draw(), draw=random.random), "self.draw"),
    "new generator": (lambda: Keeping(lambda _, x: x * np.random.default_rng().random()), "unseeded generator"),
    "new Random": (lambda: Keeping(lambda _, x: x * random.Random().random()), "unseeded generator"),
    "caught": (lambda: Keeping(swallowing_errors), r"random.random\(\)"),
    "clock": (lambda: Keeping(lambda _, x: x * (time.time() % 2)), r"time.time\(\)"),
    "reseeding": (lambda: Keeping(lambda _, x: torch.manual_seed(0) and x + torch.rand(3)), "torch.manual_seed"),
    "fixed noise": (
        lambda: Keeping(lambda _, x: x + torch.rand(3, generator=torch.Generator().manual_seed(1))),
        "own torch.Generator",
    ),
}
ACCEPTED = {
    "buffer": lambda: Keeping(replacing_a_buffer, total=nn.Buffer(torch.zeros(3))),
    "refilled list": lambda: Keeping(refilling_a_list, parts=[]),
    "cached function": lambda: Keeping(lambda _, x: x * ramp(3)),
    "counts": lambda: Keeping(only_counting, n=0, stats=Counter(calls=2)),
    "logs": lambda: Keeping(logging, history=[]),
    "table": lambda: Keeping(caching_a_table, length=0, table=None, scale=nn.Buffer(torch.tensor(2.0))),
    "seeded": lambda: Keeping(seeded),
    "seeded generator": lambda: Keeping(lambda _, x: x * np.random.default_rng(1).random()),
    "no layer dropped": lambda: Keeping(dropping_layers, rate=0.0),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_differ_between_calls_is_refused_by_name(case):
    build, name = REFUSED[case]
    with pytest.raises(ModelError, match=f"^forward .*{name}"):
        import_torch(build(), (X,))


@pytest.mark.parametrize("case", ACCEPTED)
def test_harmless_state_compiles(case, recwarn):
    module, state = ACCEPTED[case](), {}
    graph = import_torch(module, (X,))
    for step in range(3):
        assert_close([interpret(graph, {"x": to_numpy(X + step)}, state)["output"]], [module(X + step)])
    assert not recwarn


def test_compiling_leaves_the_models_variables_alone():
    history, before = [], random.getstate()
    module = Keeping(logging, history=history)
    import_torch(module, (X,))
    assert module.history is history
    assert not history
    assert not hasattr(module, "last")
    import_torch(module := ACCEPTED["counts"](), (X,))
    assert (module.n, module.stats) == (0, {"calls": 2})
    with pytest.raises(ModelError):
        import_torch(Keeping(lambda _, x: x * advance() * random.random()), (X,))
    assert (STEP, random.getstate()) == (0, before)
