"""Instructions as `dojoc dis` begins them, so that a fault can be found in a core's listing."""

from __future__ import annotations

from dojort.mesh.instructions import LAUNCH, Buffer, Compute, Exchange, Fetch, Ready, Store, Wait


def transfer_text(transfer: Fetch | Store, is_worker: bool) -> str:
    tag = f"t{transfer.tag}"
    if isinstance(transfer, Fetch):
        home, verb = transfer.source.buffer, "load" if transfer.source.buffer.space == "dram" else "receive"
        return f"{verb:8} {tag}  {_buffer(transfer.buffer)}" if is_worker else f"send     {tag}  from {_home(home)}"
    home, verb = transfer.target.buffer, "store" if transfer.target.buffer.space == "dram" else "send"
    return f"{verb:8} {tag}  {_buffer(transfer.buffer)}" if is_worker else f"receive  {tag}  {_home(home)}"


def ready_text(ready: Ready) -> str:
    return f"ready    t{ready.tag}  {_buffer(ready.buffer)}"


def compute_text(compute: Compute) -> str:
    functions = " ".join(step.label for step in compute.body if step.fn not in ("load", "const"))
    return f"compute  {_buffer(compute.result.buffer)} {compute.accumulate or ''}= {functions or 'copy'}"


def wait_text(wait: Wait) -> str:
    return "launch" if wait.tag == LAUNCH else f"wait     t{wait.tag}" + "  this slot" * bool(wait.trips)


def exchange_text(exchange: Exchange) -> str:
    return f"{exchange.action:8} {exchange.home.buffer.space.upper()} {_buffer(exchange.home.buffer)}"


def _home(buffer: Buffer) -> str:
    return "DRAM " * (buffer.space == "dram") + _buffer(buffer)


def _buffer(buffer: Buffer) -> str:
    slots = "|".join(f"{buffer.address + slot * buffer.slot_bytes:#08x}" for slot in range(buffer.slots))
    return f"{slots} {buffer.dtype}[{'x'.join(map(str, buffer.shape)) or 'scalar'}]"
