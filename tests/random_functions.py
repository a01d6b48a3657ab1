"""Seeded PyTorch functions of views, in-place writes and graph breaks, and whether both doors agree with eager on them.

A function is Python source, grown one line at a time. A line is kept only if eager PyTorch accepts it.
"""

import random
import warnings
from dataclasses import dataclass

import numpy as np
import torch

import dojoc
from dojoc.frontend.torch.sharing import overlapping

OPTIONS = {"overrides": {"die.columns": 1, "die.rows": 2, "die.dead": []}, "strategy": "greedy"}
SHAPES = [(4, 4), (2, 6), (3, 4), (2, 3, 2), (2, 2, 4)]

# `{a}` and `{b}` are earlier tensors, `{d}` is a dimension of `{a}`, `{i}` a position along it and `{k}` a number.
VIEWS = [
    *("{a}[1:]", "{a}[..., ::2]", "{a}[..., 1:3]", "{a}.select({d}, {i})", "{a}.narrow({d}, {i}, 1)", "{a}[None]"),
    *("{a}.transpose({d}, -1)", "{a}.mT", "{a}.movedim({d}, 0)", "{a}.view(-1)", "{a}.view(2, -1)", "{a}.squeeze()"),
    *("{a}.chunk(2, {d})[-1]", "{a}.unbind({d})[{i}]", "{a}.diagonal({i} - 1)", "{a}.unfold({d}, 2, 2)"),
    *("{a}.expand(2, *{a}.shape)", "{a}.detach()", "{a}.as_strided((2,), {a}.stride()[-1:])"),
    # Whether these copy depends on strides, or is not declared.
    *("{a}.reshape(-1)", "{a}.flatten({d})", "{a}.contiguous()", "{a}.float()", "torch.atleast_2d({a})"),
    *("torch.nn.functional.dropout({a}, 0.5, False)", "torch.einsum('...ab->...ba', {a})"),
]
COPIES = ["{a} * {k}", "{a} + {b}", "{a}.clone()", "{a}.sum({d})", "{a} @ {b}.mT", "{a}.flip({d})", "{a}[[0, 1]]"]
WRITES = [
    *("{a} += {k}", "{a}.mul_({k})", "{a}.neg_()", "{a}.relu_()", "{a}.zero_()", "{a}.clamp_(-2.5, 2.5)"),
    *("{a}.add_({b})", "{a}.copy_({b})", "{a}.sub_({b}.sum())", "{a}[{i}] = {k}", "{a}[..., 1:] = {b}[..., :1]"),
    *("{a}.masked_fill_({a} > 0, {k})", "{a}[None][{a}[None] < 0] = {k}", "{a}[[0]] += {k}", "{a}.cumsum_({d})"),
    *("torch.add({b}, {k}, out={a})", "torch._foreach_add_([{a}], {k})"),
]
BREAK = "graph_break()"
# How the second argument, and the second buffer, lie in the memory of the first
SECONDS = ["{a}.flip(0)", "{a}[0]", "{a}[..., 1:]", "{a}.mT", "{a}.view(-1)[2:]", "{a}"]


@dataclass(frozen=True)
class Case:
    seed: int
    shape: tuple
    lines: tuple
    returned: tuple
    second_inputs: tuple  # For each call
    second_buffer: str
    has_gradients: bool

    @property
    def source(self):
        start = ["b0, b1, w = self.b0, self.b1, self.w", "v = x0 * w"]
        body = [*start, *self.lines, f"return ({', '.join(self.returned)},)"]
        return "def forward(self, x0, x1):\n" + "".join(f"    {line}\n" for line in body)

    def module(self, breaks=False):
        scope = {"torch": torch, "graph_break": torch._dynamo.graph_break if breaks else lambda: None}
        exec(self.source, scope)
        module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})()
        module.w = torch.nn.Parameter(self._values(0), self.has_gradients)
        module.b0 = torch.nn.Buffer(self._values(1))
        module.register_buffer("b1", eval(self.second_buffer.format(a="a"), {"a": module.b0}))
        return module

    def inputs(self, call, apart=False):
        first = self._values(2 + call)
        second = eval(self.second_inputs[call].format(a="a"), {"a": first})
        return first, second.clone() if apart else second

    def _values(self, salt):
        """Small whole numbers, so that sums are exact in any order."""
        return torch.randint(-4, 5, self.shape, generator=torch.Generator().manual_seed(self.seed * 8 + salt)).float()


def random_case(seed):
    rng = random.Random(seed)
    second = rng.choice(SECONDS)
    # The second call keeps the shapes and strides, but may share memory where the first did not, or elsewhere.
    again = {"{a}[0]": "{a}[1]", "{a}.flip(0)": "{a}[:]", "{a}.mT": "{a}.clone().mT"}.get(second, second)
    settings = ((second, again), rng.choice(SECONDS), rng.random() < 0.3)
    shape, lines, names = rng.choice(SHAPES), [], ["x0", "x1", "b0", "b1", "v"]
    tensors = _eager_tensors(Case(seed, shape, (), tuple(names), *settings))
    for _ in range(rng.randint(4, 12)):
        kind = rng.choices([VIEWS, COPIES, WRITES, [BREAK]], [8, 2, 7, 2])[0]
        for _ in range(4):
            a, b = rng.choice([*names, *names[-2:] * 3]), rng.choice(names)
            d = rng.randrange(max(tensors[a].dim(), 1))
            i = rng.randrange(max((*tensors[a].shape, 1)[d], 1))
            line = rng.choice(kind).format(a=a, b=b, d=d, i=i, k=rng.choice([-3, 2, 5]))
            if kind is WRITES and b in line.replace(a, "", 1) and "sum" not in line:
                line = line.replace(b, f"({b} * 1)") if a != b else f"{a}.add_({a} * 1)"  # Overlap is undefined.
            grown = [*names, f"t{len(lines)}"] if kind in (VIEWS, COPIES) else names
            line = line if grown is names else f"{grown[-1]} = {line}"
            if found := _eager_tensors(Case(seed, shape, (*lines, line), tuple(grown), *settings)):
                lines, names, tensors = [*lines, line], grown, found
                break
    returned = dict.fromkeys([*rng.sample(names, 2), names[-1], "v"])
    return Case(seed, shape, tuple(lines), tuple(returned), *settings)


def _eager_tensors(case):
    """None if PyTorch refuses the function or warns of it, or if a gradient would outlive the call."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for call, apart in ((0, False), (1, False), (0, True)):
                module, inputs = case.module(), case.inputs(call, apart)
                results = module(*inputs)
                _gradient(module, results)
                if any(x.requires_grad for x in (*inputs, module.b0, module.b1)):
                    return None
    except (RuntimeError, IndexError, Warning):
        return None
    return dict(zip(case.returned, results))


def _gradient(module, results):
    terms = [(y * torch.arange(y.numel()).view(y.shape)).sum() for y in results if y.requires_grad]
    return torch.autograd.grad(sum(terms), module.w, materialize_grads=True) if terms else ()


def _same(found, expected, what):
    assert len(found) == len(expected), what
    for at, pair in enumerate(zip(found, expected)):
        ours, theirs = (x.detach().numpy() if torch.is_tensor(x) else x for x in pair)
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, err_msg=f"{what} {at}", strict=True)


def check_whole(case):
    """Two runs give eager's outputs, then each input that was written, and leave eager's buffers."""
    module = case.module()
    program = dojoc.compile(module, case.inputs(0, apart=True), **OPTIONS)
    for _ in range(2):
        inputs = dict(zip(("x0", "x1"), case.inputs(0, apart=True)))
        found = program.run({name: x.numpy().copy() for name, x in inputs.items()})
        expected = [*module(*inputs.values()), *(x for x in inputs.values() if x._version)]
        _same(list(found.values()), expected, "output")
        state = program.state_dict()
        _same(list(state.values()), [getattr(module, key) for key in state], "buffer")


def check_backend(case, backend="dojoc"):
    """Two calls give eager's outputs and gradient, leave the same in inputs and buffers, and share the same memory."""
    torch.compiler.reset()
    eager, ours = case.module(), case.module(breaks=True)
    compiled = torch.compile(ours, backend=backend, options=OPTIONS if backend == "dojoc" else None)
    for call in range(2):
        seen = []
        for module, function in ((ours, compiled), (eager, eager)):
            inputs = case.inputs(call)
            results = function(*inputs)
            tensors = [*results, *inputs, module.b0, module.b1]
            seen.append(([*tensors, *_gradient(module, results)], overlapping(dict(enumerate(tensors)))))
        _same(seen[0][0], seen[1][0], f"call {call}, tensor")
        assert seen[0][1] == seen[1][1], f"call {call} shares memory as {seen[0][1]}, not {seen[1][1]}"
