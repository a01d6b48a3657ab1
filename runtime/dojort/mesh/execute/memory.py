"""The contents of SRAM and DRAM, by address."""

from __future__ import annotations

from bisect import bisect_left, insort
from dataclasses import dataclass, field

from dojort.dtypes import Array, DType
from dojort.errors import ProgramError
from dojort.kernel.access import Access
from dojort.mesh.execute import blocks
from dojort.mesh.execute.tape import Value
from dojort.mesh.instructions import Buffer, Semaphore
from dojort.mesh.split import Grid, Split


@dataclass(frozen=True, eq=False)
class Windows:
    """The tiles that an instruction delivers, not yet cut from their tensor. Few readers need that copy."""

    tensor: Value  # In `dtype` itself, or in its carrier
    shape: tuple[int, ...]
    dtype: DType
    split: Split
    access: Access
    depth: int = 0

    @staticmethod
    def blocks_of(tensor: Value, dtype: DType, layout: Split) -> Windows:
        return Windows(tensor, layout.sizes, dtype, blocks.shared(layout), blocks.plain_access(len(layout.sizes)))

    @property
    def trips(self) -> tuple[int, ...]:
        return tuple(trips for _, trips in self.split.loops[: self.depth])

    def cut(self, tensor: Array) -> Array:
        return blocks.windows(tensor, self.split, self.access, self.depth, self.dtype.carrier)


@dataclass(eq=False)
class Extent:
    """What one write left at one address, on all the cores of a grid.

    Its data has an axis per grid axis and then the buffer's own. Cores that received the same bytes share them: such an
    axis has length 1 or stride 0. Data is never changed once it can be seen, so a transfer's result may be a view of
    its source.
    """

    end: int
    shape: tuple[int, ...]
    dtype: DType
    grid: Grid
    held: Value | Windows
    # Where `held` is what all the trips of some loops write: which trip this is
    trip: tuple[int, ...] = ()
    arriving: set[Semaphore] = field(default_factory=set)  # Of the transfers that are writing it
    leaving: set[Semaphore] = field(default_factory=set)  # Of the transfers that are reading it
    # While a loop fills it tile by tile: the private array that its data is a view of. Readers must copy.
    canvas: Value | None = None
    # Set on partial results, which can only be stored with this combine: they are held already merged across cores.
    merged: str | None = None
    # Set on a result that already includes trips to come, so that nothing else may read it.
    is_early: bool = False

    @property
    def value(self) -> Value:
        return self.held.tensor if isinstance(self.held, Windows) else self.held


class Memory:
    """A write destroys whatever it overlaps, and a read must find exactly what was written.

    That is stricter than bytes: where real memory would give garbage, this raises.
    """

    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self.microbatch = 0
        self._extents: dict[int, Extent] = {}
        self._starts: list[int] = []

    def copy(self) -> Memory:
        """It shares its extents, so they may be read or overwritten, but not changed."""
        twin = Memory(self.name, self.capacity)
        twin._extents, twin._starts = dict(self._extents), list(self._starts)
        return twin

    def unshare(self) -> None:
        self._extents = {
            at: Extent(e.end, e.shape, e.dtype, e.grid, e.held, e.trip, merged=e.merged, is_early=e.is_early)
            for at, e in self._extents.items()
        }

    def extents(self) -> list[tuple[int, Extent]]:
        return [(start, self._extents[start]) for start in self._starts]

    def find(self, buffer: Buffer, iteration: int, grid: Grid) -> Extent | None:
        extent = self._extents.get(self._address(buffer, iteration))
        matches = extent and (extent.shape, extent.dtype, extent.grid) == (buffer.shape, buffer.dtype, grid)
        return extent if matches else None

    def read(self, buffer: Buffer, iteration: int, grid: Grid) -> Extent:
        extent = self.find(buffer, iteration, grid)
        if extent is None:
            raise ProgramError(
                f"it reads {buffer.dtype}{list(buffer.shape)} at {self.name} {self._address(buffer, iteration):#x}, "
                "which was never written or has been overwritten"
            )
        # A loop that updates a tensor in place reads tiles that it has yet to write.
        if extent.arriving and extent.canvas is None:
            raise ProgramError(
                f"it reads {self.name} {self._address(buffer, iteration):#x} before waiting for its transfer"
            )
        return extent

    def update(self, buffer: Buffer, grid: Grid) -> Extent:
        """One of which some elements are about to change."""
        if (extent := self.read(buffer, 0, grid)).leaving:
            raise ProgramError(f"it changes {self.name} {self._address(buffer, 0):#x} while a transfer is using it")
        return extent

    def write(
        self, buffer: Buffer, iteration: int, grid: Grid, held: Value | Windows, trip: tuple[int, ...] = ()
    ) -> Extent:
        start = self._address(buffer, iteration)
        end = start + buffer.slot_bytes
        if start < 0 or end > self.capacity:
            raise ProgramError(f"it writes {start:#x} to {end:#x}, outside the {self.capacity} bytes of {self.name}")
        last = bisect_left(self._starts, end)
        first = last
        while first and self._extents[self._starts[first - 1]].end > start:
            first -= 1
            overwritten = self._extents.pop(self._starts[first])
            if overwritten.arriving or overwritten.leaving:
                raise ProgramError(f"it overwrites {self.name} {self._starts[first]:#x} while a transfer is using it")
        del self._starts[first:last]
        insort(self._starts, start)
        self._extents[start] = extent = Extent(end, buffer.shape, buffer.dtype, grid, held, trip)
        return extent

    def _address(self, buffer: Buffer, iteration: int) -> int:
        slot = self.microbatch % buffer.copies * buffer.slots + iteration % buffer.slots
        return buffer.address + slot * buffer.slot_bytes if slot else buffer.address


Memories = dict[str, Memory]


def copied(memories: Memories) -> Memories:
    return {space: memory.copy() for space, memory in memories.items()}


def values_in(memories: Memories) -> list[Value]:
    return [extent.value for memory in memories.values() for _, extent in memory.extents()]


def outline(memories: Memories) -> list[object]:
    """All that an instruction can tell of them, between two sections: everything but the data."""
    numbers: dict[Value | Windows, int] = {}  # They show which extents share what they hold.
    found: list[object] = []
    for space, memory in memories.items():
        for start, e in memory.extents():
            held = e.held
            form = (held.shape, held.split, held.access, held.depth) if isinstance(held, Windows) else None
            sharing = numbers.setdefault(held, len(numbers)), numbers.setdefault(e.value, len(numbers))
            found.append((space, start, e.shape, e.dtype, e.grid, e.trip, e.merged, e.is_early, form, sharing))
    return found
