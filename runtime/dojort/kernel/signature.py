"""Index notation: that of `numpy.einsum`, with several results, and brackets round the indices needed whole."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import digits

from dojort.errors import ModelError

ANY = "*"  # How `...` is held. For given shapes it becomes one digit for each dimension.

_TERM = re.compile(r"(?:[A-Za-z*]|\[[A-Za-z*]+\])*")


@dataclass(frozen=True)
class Signature:
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    whole: str

    @staticmethod
    def parse(text: str) -> Signature:
        sides = [side.split(",") for side in compact(text).split("->")]
        if len(sides) != 2 or not all(_TERM.fullmatch(term) for side in sides for term in side):
            raise ModelError(f'the signature {text!r} is not like "...[d], [d] -> ...[d]", with a letter per index')
        inputs, results = (tuple(re.sub(r"[\[\]]", "", term) for term in side) for side in sides)
        whole = "".join(dict.fromkeys("".join(re.findall(r"\[(.*?)\]", compact(text)))))
        for term in (*inputs, *results):
            if len(set(term)) < len(term):
                raise ModelError(
                    f"the signature {text!r} repeats an index within {written(term)!r}; each is one letter"
                )
        signature = Signature(inputs, results, whole)
        for index in signature.made:
            if index == ANY or index not in whole:
                raise ModelError(
                    f"no input in the signature {text!r} has the index {written(index)!r}. An index that only results "
                    "have is a letter in brackets, with its length in `lengths`"
                )
        return signature

    @property
    def indices(self) -> str:
        return "".join(dict.fromkeys("".join((*self.inputs, *self.results))))

    @property
    def made(self) -> str:
        """The indices that only results have."""
        return "".join(index for index in self.indices if index not in "".join(self.inputs))

    def bound(self, shapes: Sequence[Sequence[int]]) -> tuple[Signature, dict[str, int]]:
        """The signature without `...`, and the lengths that the inputs give. Those of 1 broadcast, as in NumPy."""
        if len(shapes) != len(self.inputs):
            raise ModelError(f"its signature has {len(self.inputs)} inputs, but it is given {len(shapes)} tensors")
        spans = [len(shape) - len(term.replace(ANY, "")) for term, shape in zip(self.inputs, shapes)]
        for term, shape, span in zip(self.inputs, shapes, spans):
            if not 0 <= span <= len(digits) * (ANY in term):
                raise ModelError(f"an input of shape {list(shape)} does not fit the indices {written(term)!r}")
        spread = digits[: max(spans)]
        inputs = tuple(term.replace(ANY, spread[len(spread) - span :]) for term, span in zip(self.inputs, spans))
        lengths: dict[str, int] = {}
        for term, shape in zip(inputs, shapes):
            for index, length in zip(term, shape):
                if lengths.get(index, 1) == 1:
                    lengths[index] = length
                elif length not in (1, lengths[index]):
                    raise ModelError(
                        f"the index {written(index)!r} has the lengths {lengths[index]} and {length} in inputs of the "
                        f"shapes {', '.join(str(list(each)) for each in shapes)}"
                    )
        results = tuple(term.replace(ANY, spread) for term in self.results)
        return Signature(inputs, results, self.whole.replace(ANY, spread)), lengths


def compact(text: str) -> str:
    return "".join(text.split()).replace("...", ANY)


def written(indices: str) -> str:
    """The indices as users write them, with an ellipsis."""
    return re.sub(r"[*\d]+", "...", indices)
