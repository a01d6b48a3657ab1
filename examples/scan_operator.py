"""A user-defined operator: the gated recurrence h[t] = a[t] * h[t-1] + x[t] of state-space and linear recurrent models.

Written with tensor operations, it unrolls into several ops for each time step. As an operator it is one, which cores
share by sample and by channel. This file needs only dojort and NumPy; scan_model.py uses it from PyTorch and ONNX.
"""

import numpy as np

import dojort


# Each core needs all of t, for any of the samples and channels. A point takes a multiplication and an addition.
@dojort.operator("example::scan", "...[t]d, ...[t]d -> ...[t]d", cost=2)
def scan(a, x, reverse=False):
    h, state = np.empty_like(x), 0
    for t in range(x.shape[-2])[:: -1 if reverse else 1]:
        h[..., t, :] = state = a[..., t, :] * state + x[..., t, :]
    return h


def previous(array, reverse):
    """At each time step, the one that the scan visits just before it."""
    moved = np.roll(array, -1 if reverse else 1, axis=-2)
    moved[..., -1 if reverse else 0, :] = 0
    return moved


@scan.gradient("x", cost=2)
def scan_dx(a, x, dh, reverse=False):
    return scan(previous(a, not reverse), dh, reverse=not reverse)


@scan.gradient("a", cost=5)  # Two scans and a product
def scan_da(a, x, dh, reverse=False):
    return scan_dx(a, x, dh, reverse) * previous(scan(a, x, reverse=reverse), reverse)
