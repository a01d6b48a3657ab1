"""Chooses inputs and a reference for a model, runs its program, and gives the verdict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dojoc.api import Source
from dojoc.check.compare import Comparison, Tolerance, compare, tolerance_of
from dojoc.check.inputs import seeded_inputs
from dojoc.check.reference import Arrays, Reference
from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojoc.passes.training import training_step
from dojoc.progress import progress
from dojort.dtypes import Array
from dojort.errors import DojocError, ModelError
from dojort.program.facts import Port
from dojort.program.feeds import checked_feeds
from dojort.program.program import Program


@dataclass(frozen=True)
class Verdict:
    reference: str
    inputs: str  # "given", "example" or "seeded"
    tolerance: Tolerance
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)


class Checker:
    """Refuses a model that cannot be checked when it is made, which is before the compile."""

    def __init__(self, source: Source, graph: Graph, options: Options) -> None:
        _refuse_random(graph)
        self._source, self._graph, self._options = source, graph, options
        self._reference: Reference
        if source.is_torch:
            from dojoc.check.pytorch import TorchReference

            self._reference = TorchReference(source, options)
        else:
            from dojoc.check.custom import onnx_reference

            progress.info("loading the model into onnxruntime")
            self._reference = onnx_reference(source.model, options, graph)

    def check_inputs(self, given: Mapping[str, Array]) -> None:
        """Refuses before the compile what `check` would refuse after it. What training adds has to wait."""
        added = ("labels", "lr") if self._options.train else ()
        inputs = [value for value in self._graph.inputs if value.name not in added]
        ports = {
            v.name: Port(v.shape, v.dtype) for v in inputs if v.name in given or v.name not in self._graph.defaults
        }
        checked_feeds(ports, {name: array for name, array in given.items() if name not in added})

    def check(self, program: Program, given: Mapping[str, Array] | None) -> Verdict:
        formats = self._options.precision, self._options.weight_format, self._options.cache_format
        reference, tolerance = self._reference, tolerance_of(self._graph, *formats)
        inputs, chosen = ("given", given) if given is not None else self._own_inputs()
        feeds = checked_feeds(program.code.inputs, chosen)
        progress.info("computing values")
        outputs = program.run(feeds)
        progress.info(f"running {reference.name}")
        feeds |= self._graph.fixed_inputs
        if self._options.train:
            comparisons, notes = reference.compare_step(feeds, outputs["loss"], program.state_dict, tolerance)
        else:
            expected, notes = reference.outputs(feeds), []
            comparisons = [compare(name, outputs.get(name), expected[name], tolerance.outputs) for name in expected]
        verdict = Verdict(reference.name, inputs, tolerance, tuple(comparisons), tuple(notes))
        return verdict if verdict.passed else self._with_roundings(verdict, feeds)

    def _with_roundings(self, verdict: Verdict, feeds: Arrays) -> Verdict:
        """Where a model rounds, outputs that disagree do not yet show a fault."""
        inconclusive = replace(verdict, notes=(*verdict.notes, *_rounding_notes(self._graph)))
        if self._source.is_torch or self._options.train:
            return inconclusive
        from dojoc.check.quantized import measure_roundings, rounded_tensors
        from dojoc.frontend.onnx.files import open_model

        model, tolerance = open_model(self._source.model), verdict.tolerance
        if not rounded_tensors(model.proto.graph):
            return inconclusive
        try:
            found = measure_roundings(model, self._options, feeds, self._reference.outputs(feeds), tolerance.outputs)
        except DojocError as error:
            return replace(inconclusive, notes=(*inconclusive.notes, f"It cannot be compared at each one: {error}"))
        outputs = tuple(map(found.allowing, verdict.comparisons))
        note = (
            f"The model rounds {found.count:,} tensors to whole numbers, where a difference in the last bit can round "
            "the other way and grow. So it was also compiled to give those tensors, and compared from each rounding to "
            "the next. If that agrees, an output may differ by twice what flipped roundings alone were seen to cause."
        )
        widest = replace(tolerance, outputs=max(tolerance.outputs, *(each.tolerance for each in outputs)))
        return replace(verdict, tolerance=widest, comparisons=(*outputs, *found.between), notes=(*verdict.notes, note))

    def _own_inputs(self) -> tuple[str, dict[str, Array]]:
        """The first candidate that the reference accepts and that gives it no NaN, which would hide errors."""
        graph, options = self._graph, self._options
        progress.info("choosing inputs")
        examples = self._reference.examples()
        kept = {
            v.name: examples[v.name] for v in graph.inputs if v.name in examples and examples[v.name].shape == v.shape
        }
        kind = "example" if kept and len(kept) == len(graph.inputs) else "seeded"
        fed = training_step(graph, "sgd", loss=options.loss, class_axis=options.class_axis) if options.loss else graph
        candidates = seeded_inputs(fed)
        if kind == "example":
            return kind, next(candidates) | kept
        accepted, refusals = [], []
        for feeds in candidates:
            try:
                outputs = self._reference.outputs({**feeds, **kept, **graph.fixed_inputs})
            except ModelError as error:
                refusals.append(error)
                continue
            if not any(np.isnan(array).any() for array in outputs.values()):
                return kind, feeds | kept
            accepted.append(feeds | kept)
        if not accepted:
            raise ModelError(f"found no valid inputs; give some with --inputs. On seeded ones, {refusals[0]}")
        return kind, accepted[0]


def _rounding_notes(graph: Graph) -> list[str]:
    rounding = [op.label for op in graph.ops if any(step.fn == "round" for step in op.body)]
    return [
        f"The model rounds to whole numbers (first in the layer {label!r}), as quantised models do. A difference in "
        "the last bit can round the other way and grow from there, so right results may disagree. Try other --inputs."
        for label in rounding[:1]
    ]


def _refuse_random(graph: Graph) -> None:
    if random := [op.label for op in graph.ops if any(step.fn == "uniform" for step in op.body)]:
        raise ModelError(
            f"the model draws random numbers (first in the layer {random[0]!r}), so no two implementations agree. "
            "To check it, turn dropout and sampling off, as module.eval() does."
        )
