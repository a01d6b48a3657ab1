"""The executor's checks of memory without its data: whatever a section reads, the host or an earlier one has written.

The clock itself refuses a kernel that breaks a rule, and a stream that deadlocks.
"""

from __future__ import annotations

from dojort.errors import ProgramError
from dojort.rdu.code import Home, RduCode
from dojort.rdu.memory import Memory


def rehearse(code: RduCode) -> None:
    """All ranks have the same tensors at the same addresses, so one stands for them."""
    memory = Memory(0, code.ranks)
    for home in (*code.images.values(), *code.input_homes.values()):
        memory.reserve(home)
    for number, section in enumerate(code.sections):
        configuration = code.configurations[section.configuration]
        homes = list(map(Home, configuration.tensors, section.addresses))
        empty = {at for at, tensor in enumerate(configuration.tensors) if 0 in tensor.shape}
        read, written = configuration.read - empty, configuration.written - empty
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
