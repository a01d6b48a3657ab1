"""The points of a sweep: every combination of the values that are varied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from dojoc.generation.request import Request, check_options
from dojoc.options import Options
from dojort.errors import OptionError

# What decides which work is done, as opposed to how and where
_WORK = ("args", "dims", "shapes", "constants", "expert_load", "train", "loss", "class_axis")


@dataclass(frozen=True)
class Axis:
    key: str  # As the user wrote it, like the texts
    keyword: str  # A compile keyword, `args` or `request`
    entry: str | None  # Within that keyword's table, if it is one
    texts: tuple[str, ...]
    values: tuple[Any, ...]  # None stands for a compile keyword's default


@dataclass(frozen=True)
class Point:
    cells: Mapping[str, str]  # By the axes' keys
    keywords: Mapping[str, Any]

    @property
    def work(self) -> str:
        """A key that is equal for points whose times can be compared."""
        lengths = [count for name, count in self.keywords.get("request", {}).items() if name != "batch"]
        return repr([*(self.keywords.get(name) for name in _WORK), *lengths])

    @property
    def reading(self) -> str:
        """A key for points that share the model's graphs. In fp32, a Hugging Face model is built anew."""
        return repr([self.work, self.keywords.get("request"), self.keywords.get("precision") == "fp32"])

    @property
    def generates(self) -> bool:
        return bool(self.keywords.get("request"))

    def request(self) -> Request | None:
        return Request(**self.keywords["request"]) if self.generates else None

    def options(self) -> Options:
        options = Options.from_keywords(
            **{k: value for k, value in self.keywords.items() if k not in ("args", "request")}
        )
        if self.generates:
            check_options(options)
        if options.dump_ir:
            raise OptionError("--dump-ir is for one compilation; use `dojoc compile`")
        return options


def points_of(keywords: Mapping[str, Any], axes: Sequence[Axis]) -> list[Point]:
    """The last axis changes fastest."""
    return [point_at(keywords, axes, choices) for choices in product(*(range(len(axis.texts)) for axis in axes))]


def point_at(keywords: Mapping[str, Any], axes: Sequence[Axis], choices: Sequence[int]) -> Point:
    changed = dict(keywords)
    for axis, choice in zip(axes, choices):
        value = axis.values[choice]
        changed[axis.keyword] = {**changed.get(axis.keyword, {}), axis.entry: value} if axis.entry else value
    return Point({axis.key: axis.texts[choice] for axis, choice in zip(axes, choices)}, changed)
