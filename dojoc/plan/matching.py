"""Finds the ops that a plan's entries mean, in a graph that may have changed since the plan was written."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dojoc.ir.graph import Op, Value
from dojoc.plan.names import Names, parts_of
from dojort.errors import OptionError
from dojort.messages import abridged

# Exporters number the nodes outside any module through the whole model, as in `add_13`.
_SERIAL = re.compile(r"_\d+$")


class Traits(NamedTuple):
    """What tells an op from others. An entry may leave any of it unsaid, as None."""

    layer: str | None = None
    role: str | None = None
    sizes: tuple[int, ...] | None = None
    form: str | None = None
    weights: tuple[bool, ...] | None = None  # Per operand, whether it is one
    is_output: bool | None = None


def _form(op: Op, weights: Sequence[object]) -> str:
    """Its reductions and operands, such as `dot(x,w)`. `weights` is true for each operand that is one."""
    reductions = "+".join([step.fn for step in op.body if step.factors and step.fn != "index"])
    letters = ["t" if o.access.lookups else "w" if is_weight else "x" for o, is_weight in zip(op.operands, weights)]
    return f"{reductions or 'map'}({','.join(letters)})"


def described(op: Op, weights: Sequence[object]) -> dict[str, Any]:
    """The keys of an entry that say which op it is for."""
    return {"layer": op.layers[0] if op.layers else "", "form": _form(op, weights), "sizes": list(op.sizes)}


def matches(
    entries: Mapping[str, Traits],
    ops: Iterable[Op],
    names: Names,
    weights: Collection[Value] = (),
    outputs: Collection[Value] = (),
) -> dict[str, Op]:
    """Each entry's op, by the entry's name. The op has all the entry's traits, and no op is matched twice."""
    left = {}
    for op in ops:
        name, is_weight = names.of(op.result), tuple(operand.value in weights for operand in op.operands)
        layer, role, _ = parts_of(name) or (op.label, None, None)
        left[name] = op, Traits(layer, role, op.sizes, _form(op, is_weight), is_weight, op.result in outputs)
    found = _paired(entries, left)
    rest = {name: _without_serial(traits) for name, traits in entries.items() if name not in found}
    if rest:
        taken = {op.result for op in found.values()}
        left = {name: (op, _without_serial(traits)) for name, (op, traits) in left.items() if op.result not in taken}
        found |= _paired(rest, left)
    return found


def named_ops(
    wanted: Collection[str], entries: Mapping[str, Traits], ops: Sequence[Op], names: Names, weights: Collection[Value]
) -> dict[str, Op]:
    """The ops that a plan's lists name. A name is matched through its entry, or else by itself."""
    found = matches({name: traits._replace(is_output=None) for name, traits in entries.items()}, ops, names, weights)
    if rest := {name: Traits(entries.get(name, Traits()).layer) for name in wanted if name not in found}:
        found |= matches(rest, ops, names)
    return {name: found[name] for name in wanted if name in found}


def in_other_layers(ops: Iterable[Op], entries: Iterable[Traits]) -> set[Value]:
    """The results of the layers that a plan says nothing of."""
    layers = {traits.layer for traits in entries}
    return {op.result for op in ops if op.layers and op.label not in layers} if any(layers) else set()


def _without_serial(traits: Traits) -> Traits:
    return traits._replace(layer=traits.layer and _SERIAL.sub("", traits.layer))


def _paired(entries: Mapping[str, Traits], ops: Mapping[str, tuple[Op, Traits]]) -> dict[str, Op]:
    """Among ops with the same traits, by name. If a name is gone, the others may have moved too, so by order."""
    alike: dict[tuple[bool, ...], dict[Traits, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, traits in entries.items():
        alike[tuple(trait is not None for trait in traits)][traits].append(name)
    found: dict[str, Op] = {}
    for is_said, groups in alike.items():
        taken = {op.result for op in found.values()}
        candidates: dict[tuple[object, ...], dict[str, Op]] = defaultdict(dict)
        for name, (op, traits) in ops.items():
            if op.result not in taken:
                candidates[tuple(trait if said else None for trait, said in zip(traits, is_said))][name] = op
        for traits, group in groups.items():
            # Format 1 names an op by its result.
            known = {op.result.name: op for op in candidates[traits].values()} | candidates[traits]
            named = {name: known[name] for name in group if name in known}
            is_vague = traits.layer is None or traits.sizes is None
            found |= named if is_vague or len(named) == len(group) else zip(group, candidates[traits].values())
    return found


def mismatch_notes(entries: Collection[str], stale: Sequence[str], unpinned: Sequence[str]) -> list[str]:
    """Notes that list the `stale` ones among the plan's `entries`, and the ops that have none."""
    if entries and len(stale) == len(entries):
        raise OptionError(
            f"none of its ops, such as {stale[0]!r}, is in this model with the same sizes. It is for another model or "
            "other shapes. To keep its other decisions, leave out its 'ops'"
        )
    notes = []
    if stale:
        count = f"{len(stale):,} of the plan's {len(entries):,} entries"
        notes.append(f"No op matches {count}: {abridged(stale, 4)}.")
    if unpinned:
        count = f"{len(unpinned):,} op{'s' * (len(unpinned) > 1)}"
        notes.append(f"The search mapped {count} that the plan does not pin: {abridged(unpinned, 4)}.")
    return notes
