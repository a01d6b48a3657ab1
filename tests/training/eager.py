"""Compares compiled training steps, run on the executor, with eager PyTorch in float64."""

import copy
import inspect

import numpy as np
import torch

import dojoc

SMALL = {"die.columns": 4, "die.rows": 3}
SGD = {"train": "sgd", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}
ADAMW = {"train": "adamw", "lr": 0.005}


def feeds(module, inputs):
    return {name: x.numpy() for name, x in zip(inspect.signature(module.forward).parameters, inputs)}


def assert_follows_eager(module, batches, rates=None, **options):
    """Compiles `module`, which returns its loss, with these keywords, and takes a step per batch. Gives the program."""
    program = dojoc.compile(module, batches[0], **options)
    scheduled = [{"lr": rate} for rate in rates] if rates else [{}] * len(batches)
    losses = [program.run(feeds(module, batch) | rate)["loss"] for batch, rate in zip(batches, scheduled)]
    assert_matches_eager(losses, program.state_dict(), module, batches, rates, **options)
    return program


def assert_matches_eager(losses, state, module, batches, rates=None, **options):
    """Losses, weights and buffers may each be off by 1e-3 of their largest, or by three times fp32 eager's error."""
    exact_losses, exact = train_eagerly(module, batches, torch.float64, rates, **options)
    single_losses, single = train_eagerly(module, batches, torch.float32, rates, **options)
    _assert_within({"loss": np.array(losses)}, {"loss": exact_losses}, {"loss": single_losses})

    assert {key: array.shape for key, array in state.items()} == {key: array.shape for key, array in exact.items()}
    weights = {key for key, _ in module.named_parameters(remove_duplicate=False)}
    counters = {key for key, array in exact.items() if array.dtype.kind != "f"}
    for key in counters:
        np.testing.assert_array_equal(state[key], exact[key], err_msg=key)
    _assert_within(state, {key: exact[key] for key in exact.keys() - weights - counters}, single)
    allowed = _assert_within(state, {key: exact[key] for key in weights}, single)
    moved = max(np.abs(exact[key] - module.state_dict()[key].double().numpy()).max() for key in weights)
    assert moved > 3 * allowed, "the weights move so little that a program which trained nothing might pass"


def train_eagerly(module, batches, dtype, rates=None, *, train, **options):
    """The losses and the final state of a copy of `module`."""
    module = copy.deepcopy(module).to(dtype)
    settings = {key: options[key] for key in ("lr", "momentum", "weight_decay") if key in options}
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[train](module.parameters(), **settings)
    losses = []
    for step, batch in enumerate(batches):
        if rates:
            optimizer.param_groups[0]["lr"] = rates[step]
        optimizer.zero_grad()
        loss = module(*(x.to(dtype) if x.is_floating_point() else x for x in batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses), {key: tensor.numpy() for key, tensor in module.state_dict().items()}


def _assert_within(actual, exact, single):
    largest = max((np.abs(array).max() for array in exact.values()), default=0)
    own_error = max((np.abs(single[key] - array).max() for key, array in exact.items()), default=0)
    allowed = max(1e-3 * largest, 3 * own_error)
    for key, array in exact.items():
        np.testing.assert_allclose(actual[key], array, rtol=0, atol=allowed, equal_nan=False, err_msg=key)
    return allowed
