"""The executor's checks of memory without its data: whatever a section reads, the host or an earlier one has written.

The clock itself refuses a kernel that breaks a rule, and a stream that deadlocks.
"""

from __future__ import annotations

from dojort.errors import ProgramError
from dojort.rdu.code import Configuration, Home, Load, RduCode, Store, Table
from dojort.rdu.memory import Memory


def rehearse(code: RduCode) -> None:
    """All ranks have the same tensors at the same addresses, so one stands for them."""
    memory, uses = Memory(0, code.ranks), list(map(_read_and_written, code.configurations))
    for home in (*code.images.values(), *code.input_homes.values()):
        memory.reserve(home)
    for number, section in enumerate(code.sections):
        homes = list(map(Home, code.configurations[section.configuration].tensors, section.addresses))
        read, written = uses[section.configuration]
        try:
            for tensor in read & written:
                memory.own(homes[tensor])
            for tensor in written:
                memory.reserve(homes[tensor])
            for tensor in read | written:
                memory.own(homes[tensor])
        except ProgramError as error:
            raise ProgramError(f"in section {number}: {error}") from None
    for home in (*code.output_homes.values(), *(code.images[name] for name in code.state)):
        if 0 not in home.tensor.shape:
            memory.own(home)


def _read_and_written(configuration: Configuration) -> tuple[set[int], set[int]]:
    """The numbers of its tensors, but for empty ones."""
    tables = [each.feed for k in configuration.kernels.values() for each in k.inputs if isinstance(each.feed, Table)]
    users = [each for each in (*configuration.nodes, *tables) if isinstance(each, Load | Table | Store)]
    users = [each for each in users if 0 not in configuration.tensors[each.tensor].shape]
    return {u.tensor for u in users if not isinstance(u, Store)}, {u.tensor for u in users if isinstance(u, Store)}
