"""Trains a small network to tell three spirals apart, on the executor, at each precision.

python examples/train_spirals.py
"""

import numpy as np
import torch
from torch import nn

import dojoc

ARMS, WIDTH, BATCH, STEPS, PEAK_RATE = 3, 32, 128, 120, 0.03
MACHINE = {"target": "dojo-d1", "overrides": {"die.columns": 4, "die.rows": 3}}


def spirals(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    arms, radius = rng.integers(ARMS, size=count), rng.uniform(0.15, 1, count)
    angle = 2 * np.pi * (arms / ARMS + radius) + rng.normal(0, 0.2, count)
    return np.stack([2 * radius * np.cos(angle), 2 * radius * np.sin(angle)], 1).astype(np.float32), arms


def train(precision: str) -> tuple[float, float, float]:
    """The first loss, the mean of the last twenty, and the accuracy on new points."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    network = nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, ARMS))
    options = {"precision": precision, **MACHINE}
    step = dojoc.compile(network, (torch.zeros(BATCH, 2),), train="adamw", loss="cross-entropy", **options)
    losses = []
    for rate in np.linspace(PEAK_RATE, 0, STEPS, endpoint=False):
        points, arms = spirals(BATCH, rng)
        losses.append(float(step.run({"input": points, "labels": arms, "lr": rate})["loss"]))

    network.load_state_dict({key: torch.from_numpy(array) for key, array in step.state_dict().items()})
    points, arms = spirals(2000, rng)
    (logits,) = dojoc.compile(network, (torch.from_numpy(points),), **options).run({"input": points}).values()
    return losses[0], float(np.mean(losses[-20:])), float(np.mean(logits.argmax(1) == arms))


if __name__ == "__main__":
    for precision in ("fp32", "bf16", "cfp8"):
        first, last, accuracy = train(precision)
        print(f"{precision}: loss {first:.3f} -> {last:.4f} in {STEPS} steps; {accuracy:.2%} of new points right")
