"""Whether the parts of a stored program fit together. The machine's own rules apply when it runs."""

from __future__ import annotations

from math import prod
from operator import le

from dojort.kernel.access import Access
from dojort.program.consistency import check_access, check_body, check_facts, is_shape, require
from dojort.rdu.code import Configuration, Kernel, Load, Loop, Nest, RduCode, Store, Table, Tensor, buffers_of

_MOST_FIRINGS = 2**24


def check_rdu_consistency(code: RduCode) -> None:
    check_facts(code.facts)
    require(1 <= code.sockets <= code.machine.sockets and code.copies >= 1, "it runs on sockets that it lacks")
    is_even = code.stages == 1 or (code.stages > 1 and code.sockets % code.stages == 0 and code.copies == 1)
    require(is_even, "its sockets do not divide into its stages")
    loops = (each for each in code.schedule if isinstance(each, Loop))
    require(all(each.body and len(each.table) % len(each.body) == 0 for each in loops), "a loop ends within a turn")
    require(0 <= code.store_bytes < code.machine.core.sram, "its store is larger than a PMU")
    for configuration in code.configurations:
        _check_configuration(configuration, code.ranks)
    for number, section in enumerate(code.sections):
        require(section.configuration in range(len(code.configurations)), "section {} has no configuration", number)
        own = code.configurations[section.configuration]
        is_whole = (len(section.addresses), len(section.layers)) == (len(own.tensors), len(own.kernels))
        require(is_whole and all(section.layers), "section {} lacks addresses or names", number)
        for tensor, origin in section.origins:
            is_sound = tensor in own.read - own.written and len(origin) == len(own.tensors[tensor].shape)
            require(is_sound, "section {} has an origin that is not possible", number)
    for ports, homes in [(code.inputs, code.input_homes), (code.outputs, code.output_homes)]:
        require(homes.keys() <= ports.keys(), "a home belongs to no input or output")
        for name, home in homes.items():
            stored, fed = home.tensor.shape, ports[name].shape
            is_extended = home in code.output_homes.values() and len(fed) == len(stored) and all(map(le, fed, stored))
            require(
                fed == stored or (is_extended and ports is code.inputs),
                "{!r} is stored in another shape than its own",
                name,
            )
    require(code.outputs.keys() == code.output_homes.keys(), "an output has no home")
    require({*code.state, *code.state_dict.values()} <= code.images.keys(), "some state has no array to start from")
    for home in code.homes():
        _check_tensor(home.tensor)
        require(home.tensor.stage in range(code.stages), "a tensor lies in a stage that the program lacks")


def _check_tensor(tensor: Tensor) -> None:
    require(is_shape(tensor.shape) and tensor.shard in (None, *range(len(tensor.shape))), "a tensor has no shape")


def _check_configuration(configuration: Configuration, ranks: int) -> None:
    tensors, nodes = configuration.tensors, configuration.nodes

    def tensor(number: int) -> Tensor:
        require(number in range(len(tensors)), "a node names the tensor {}, which its section lacks", number)
        return tensors[number]

    def shape(number: int) -> tuple[int, ...]:
        node = nodes[number]
        return node.shape if isinstance(node, Kernel) else tensor(node.tensor).shape

    require(bool(configuration.kernels), "a section has no kernel")
    for number, node in enumerate(nodes):
        for buffer in buffers_of(node).values():
            kinds = Kernel if isinstance(node, Store) else Kernel | Load
            is_fed = buffer.source in range(number) and isinstance(nodes[buffer.source], kinds)
            require(is_fed and buffer.bytes >= 0, "the node {} reads from one that sends it nothing", number)
            source = nodes[buffer.source]
            is_sound = not source.prefetch if isinstance(source, Load) else buffer.dtype is None
            require(is_sound, "the node {} reads a prefetch, or a kernel in another type", number)
        after = () if isinstance(node, Kernel) else node.after
        require(all(each in range(number) for each in after), "the node {} follows one that is not before it", number)
        if isinstance(node, Store):
            made, whole = ([n for d, n in enumerate(shape(at)) if d != node.dim] for at in (node.buffer.source, number))
            is_sound = made == whole
            if node.dim is not None:
                maker = configuration.kernels[node.buffer.source]
                is_plain = maker.inputs and not maker.shares and prod(maker.nest.sizes[maker.rank :]) == 1
                is_sound &= bool(is_plain) and node.dim in range(maker.rank) and node.tensor in configuration.read
            is_sound = is_sound and configuration.kernels[node.buffer.source].dtype == tensor(node.tensor).dtype
            require(is_sound, "the store {} does not match its source", number)
            continue
        _check_nest(node.nest, ranks)
        reads: list[tuple[Access, tuple[int, ...]]] = []
        if isinstance(node, Load):
            reads.append((node.access, shape(number)))
            is_sound = not node.prefetch
            require(node.prefetch or not node.after, "the load {} follows a node, as only a prefetch can", number)
            if node.staging is not None:
                rows = tensor(node.staging)
                is_sound = (rows.space, rows.dtype, rows.shard, len(rows.shape)) == ("pmu", node.dtype, None, 2)
            require(is_sound, "the load {} has no staging tensor that suits it", number)
        else:
            factors = len(node.nest.sizes)
            is_sound = 0 <= node.rank <= factors == len(node.parts) and min(node.parts, default=1) >= 1
            require(is_sound, "the kernel {} has parts or a rank that are not possible", number)
            check_body(node.body, len(node.inputs), factors)
            reads += [
                (
                    each.access,
                    tensor(each.feed.tensor).shape if isinstance(each.feed, Table) else shape(each.feed.source),
                )
                for each in node.inputs
            ]
        for access, read in reads:
            check_access(access, len(read), len(node.nest.sizes))


def _check_nest(nest: Nest, ranks: int) -> None:
    factors = range(len(nest.sizes))
    is_sound = len(nest.tile) == len(factors) and is_shape(nest.sizes) and min(nest.tile, default=1) >= 1
    is_sound = is_sound and nest.shard in (None, *factors) and len(set(nest.loops) & set(factors)) == len(nest.loops)
    require(
        is_sound and 1 <= prod(nest.trips(ranks)) <= _MOST_FIRINGS, "the counters over {} are not possible", nest.sizes
    )
