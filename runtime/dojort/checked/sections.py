"""The two ends of a section's run."""

from __future__ import annotations

from dojort.checked.core import Core, Order
from dojort.checked.memory import FaultError, Use


class Begin(Order):
    """The start of a section's run."""

    def __init__(self, text: str) -> None:
        self._text = text

    def run(self, core: Core) -> bool:
        core.running = self._text
        return True


class End(Order):
    """No transfer may outlast its section's own instructions."""

    def run(self, core: Core) -> bool:
        if core.member != core.team.routes.edge and _unwaited(core):  # A core shares each of the DRAM's transfers.
            raise FaultError("race", "its section ends with no wait for it")
        return True

    def shown(self, core: Core) -> str:
        return _unwaited(core)[0].site()


def _unwaited(core: Core) -> list[Use]:
    """Exchanges may be awaited by later runs, and have no numbered tag."""
    held = [(tag, region) for tag, regions in core.held.items() if _is_numbered(tag) for region in regions]
    return [use for tag, region in held for use in region.uses if use.tag == tag]


def _is_numbered(tag: object) -> bool:
    return isinstance(tag, tuple) and isinstance(tag[0], int)
