"""The window attributes that convolutions and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dojoc.frontend.onnx.registry import one_of
from dojoc.ir.ops import Window
from dojort.errors import ModelError

AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def declared_windows(
    space: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> list[Window]:
    strides, dilations, pads = strides or [1] * space, dilations or [1] * space, pads or [0] * 2 * space
    steps = (kernel_shape, strides, dilations)
    if any(len(each) != space or min(each, default=1) < 1 for each in steps) or len(pads) != 2 * space:
        raise ModelError(
            f"the kernel {list(kernel_shape)}, strides {strides}, dilations {dilations} and pads {pads} "
            f"do not describe a window over {space} axes"
        )
    return [Window(*fields) for fields in zip(*steps, pads, pads[space:])]


def windows_over(lengths: Sequence[int], auto_pad: str = "NOTSET", **geometry: Any) -> list[Window]:
    one_of("auto_pad", auto_pad, *AUTO_PADS)
    windows = declared_windows(len(lengths), **geometry)
    if auto_pad.startswith("SAME"):
        return [_same(window, length, auto_pad == "SAME_LOWER") for window, length in zip(windows, lengths)]
    return [replace(window, before=0, after=0) for window in windows] if auto_pad == "VALID" else windows


def _same(window: Window, length: int, lower: bool) -> Window:
    total = max((-(-length // window.stride) - 1) * window.stride + window.reach - length, 0)
    before = (total + lower) // 2
    return replace(window, before=before, after=total - before)
