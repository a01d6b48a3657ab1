"""Fourier transforms, computed as matrix products, and mel filters."""

from __future__ import annotations

from math import pi

import numpy as np

from dojoc.frontend.onnx.files import dtype_of
from dojoc.frontend.onnx.operators.shape import unsqueeze
from dojoc.frontend.onnx.registry import Node, operator
from dojoc.frontend.onnx.static import Static, integer, known
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_table
from dojoc.ir.ops import Window, nn
from dojort.dtypes import Array
from dojort.kernel.access import Access, Index


def _transform(x: Tensor, axis: int, length: int, inverse: bool, onesided: bool) -> Tensor:
    """The last axis of `x` holds a real part and perhaps an imaginary one. `axis` is cut or zero-padded to `length`."""
    half = length // 2 + 1
    x = ops.slice_axis(x, axis, 0, half if inverse and onesided else length)
    inputs, outputs, parts = x.shape[axis], half if onesided and not inverse else length, x.shape[-1]
    shape = (inputs, parts, outputs, 1 if inverse and onesided else 2)
    check_table(*shape)

    def basis() -> Array:
        turns = np.outer(np.arange(inputs), np.arange(outputs)) % length / length
        wave = np.exp(2j * pi * turns) / length if inverse else np.exp(-2j * pi * turns)
        if inverse and onesided:  # Every bin but the first and the middle one also stands for its mirror image.
            wave[1 : (length + 1) // 2] *= 2
        waves = np.stack([wave, wave * 1j][:parts], 1)
        return np.stack([waves.real, waves.imag][: shape[3]], 3).round(15)

    labels: list[int | str] = [*range(x.rank)]
    result = [*labels[:axis], "bin", *labels[axis + 1 : -1], "part"]
    matrix = x.builder.weight("fourier_basis", shape, x.dtype.wide, basis)
    return ops.cast(ops.einsum([(nn.widen(x), labels), (matrix, [axis, x.rank - 1, "bin", "part"])], result), x.dtype)


@operator("DFT", note="Constant length and axis; a dense product, not an FFT")
def dft(
    node: Node,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Static | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = x.axis(integer(axis) if axis is not None else 1 if node.opset < 20 else -2)
    default = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    return _transform(x, along, default if dft_length is None else integer(dft_length), bool(inverse), bool(onesided))


@operator("STFT", note="Constant step and length; a dense product, not an FFT", fixed=(2,))
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = unsqueeze(signal, [2]) if signal.rank == 2 else signal
    batch, samples, parts = signal.shape
    frame = Window(window.size if window else integer(frame_length) if frame_length else samples, integer(frame_step))
    reads = (Index((0,), ((0, 1),)), frame.index(1, 1, 2), Index((2,), ((3, 1),)))
    frames = ops.view(signal, (batch, frame.outputs(samples), frame.taps, parts), Access(reads))
    return _transform(frames * nn.along(window, 2, 4) if window else frames, 2, frame.taps, False, bool(onesided))


@operator("MelWeightMatrix", note="Constant inputs")
def mel_weight_matrix(
    mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    low_hertz: Tensor,
    high_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    filters, length = integer(mel_bins), integer(dft_length)
    check_table(filters, length)
    low, high = (np.log1p(known(edge).item() / 700) for edge in (low_hertz, high_hertz))
    hertz = 700 * np.expm1(np.linspace(low, high, filters + 2, endpoint=False))
    edges = (length + 1) * hertz // integer(sample_rate)
    offset = np.arange(length // 2 + 1)[:, None] - edges[1:-1]
    width = np.where(offset < 0, edges[1:-1] - edges[:-2], edges[2:] - edges[1:-1])
    return mel_bins.builder.constant(
        np.maximum(1 - np.abs(offset) / np.maximum(width, 1), 0), dtype_of(output_datatype)
    )
