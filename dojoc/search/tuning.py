"""Every constant that tunes a search. They change how well and how soon a model is mapped, never what it computes."""

from math import inf

# Both mappers

SLIGHT = 0.01  # A share of time that is not worth a decision, and the gap at which a solver stops
WORTH_A_ROUND = 0.02  # The share of the time that a round of the search must save for another to follow
ROUNDS = 3  # After the first
SURPRISE = 0.03  # By which a measured time may exceed its estimate before the estimates are corrected
CORRECTIONS = 2
WIDENINGS = (0, 2)  # Beyond the relaxation's support, each integer solve admits so many more options for each node.
FIRST_GAP = 0.05  # A first plan this near its bound is widened only once its shape is to be timed,
DEAR_OPTIONS = 1000  # if it was chosen among more options than these.
PIVOTS_PER_EFFORT = 20_000  # Of the simplex method, for each second of --time-limit
SWEEPS = 12  # Of message passing, which shortlists the options

# Meshes: proposals

SPLITS_WEIGHED = 128  # Of an op's thousands, a rough score leaves so many to be estimated.
SPLITS_PROPOSED = 3  # By each proposer, for each op
CLASSES_WEIGHED = 8  # The heaviest op classes choose the mesh. Four times as many rank the global shardings.
GLOBAL_SHARDINGS = 12
FACTORS_TRIED = 4  # The largest of an op, and the most widespread groups of dimensions
SRAM_SHARES = (inf, 0.9, 0.45, 0.15, 0.04)  # Each split is offered with the fastest loops within each of these.
KERNEL_SRAM_SHARES = (0.9, 0.45)  # A kernel has the SRAM to itself.
LOOP_STEPS = (2, 3, 4)  # By which a path cuts a tile. The first halving frees nothing, since it then has two buffers.
LOOP_RATIOS = (4 / 3, 1.5, 2)  # By which a move of the local search changes a factor's trips
LOOP_MOVES = 4  # In a row
FAR_TOO_LARGE = 4  # Times the SRAM. Such tiles are cut where that frees the most, and so stay near to cubes.
LARGE_SHARE = 0.25  # Of all SRAM: a larger tensor is expected to come from DRAM.
WORTH_REFINING = 0.002  # The share of the step for which an op class must wait
CORES_OF_MESHES_TRIED = 2**16  # Each shape is routed core by core, and a large die gains little from another.
PADDED_KERNEL = 8  # Times what is slight: how much slower a kernel counts if its loops pad its block
SLIGHT_SHIFT = 0.25  # Of a block, by which a result's parts may lie off the cores that compute them
CROWDING = 8  # Padded by more than this factor, a tensor crowds into a strip of the mesh, and so onto few links.

# Meshes: estimates

CONTENTION = 0.25  # Of an early transfer's time, what still shows: it slows others, and may find no room to start.
ROOM_TO_LEAD = 0.15  # A buffer of more than this share of SRAM is unlikely to find room before its op.
TASKS_OVERLAPPED = 48  # The most that a transfer is taken to run beside, which keeps a plan's estimate quick
TYPICAL_TRIPS = 6  # Of loops that are yet to be chosen
ROOFLINE_EFFICIENCY = 0.7  # The share of the roofline that large tiles reach

# Meshes: memory

SRAM_PLANNED = 0.96  # The rest is for the gaps between buffers.
MORE_ROOM = 0.12  # The further share of SRAM that is left for early fetches, when a plan proves slow without it
LARGEST_RESULT = 0.75  # Of SRAM. A larger one leaves its readers no room, and the relaxation would keep a fraction.
RESIDENCE_STEP = 0.03  # Of SRAM, between the options for how many of a class's tensors stay in it
OFFLOAD_ROOM = 2.0  # A tensor on its way to or from DRAM has room in SRAM for so many times the transfer's duration.
RELOAD_LEAD = 0.25  # Of that duration: it is back so long before it is read, so that its readers can fetch ahead.
DRAM_FOR_SPEED = 0.5  # The share of a core's DRAM for replicas of weights, and for tensors that lie on few cores
SLIGHT_DRAM = 2e-6  # The share that any one weight may take there, such as a norm's
OFFLOAD_SHOWING = 0.125  # Of an offload's time, since it slows the transfers that it runs beside

# Meshes: emission

LEAD_WANTED = 16  # Times what a core's port alone would take over a transfer, since links are slower and shared
LEAD_SHARES = (1 / 32, 1 / 8, 1 / 2, 1)  # Every transfer gets these in turn, so that none takes all the spare SRAM.
DRAM_HORIZON = 0.25  # DRAM is kept busy this far ahead, as a share of all SRAM.
INDICES_HELD = 1 / 16  # A lookup runs a trip ahead if all its indices take no more than this share of its tile.
WORTH_GATHERING = 0.2  # Of an operand, what must cross a link. A halo is read where it lies.
OPS_SHARING_A_GATHER = 8  # Between two reads of a gathered copy. Training would not have the DRAM to keep all.
SMALL_GATHER = 2**20  # Bytes. Its copy is kept for all its readers.
FEWEST_TURNS = 5  # Of a repeat. With fewer, its body would run twice at the most.

# Meshes: stages and recomputation

OP_CYCLES = 500  # What an op takes on top of its work
ALIKE_ALLOWANCE = 1.25  # Stages that are alike are planned once, which is worth this much estimated time.
LEAST_BRANCH = 1 / 64  # Of the forward pass. A smaller branch is not worth a stage.
MOST_BOUNDARIES = 256  # Among which the cuts are chosen
WEIGHTS_IN_DRAM = 0.7  # The share of a region's DRAM. Saved activations need the rest.
SAVED_IN_SRAM, SAVED_IN_DRAM = 0.5, 0.9  # The shares for weights and saved values. The running ops need the rest.
SAVING_WORK, SAVING_GAP = 2.0, 1e-4  # For the solver that chooses what to recompute
ELEMENTS_TO_ACCUMULATE = 2048  # Per core. A gradient with more is summed by the op that makes it.
FAR_LARGER = 4  # Among GPUs, a gradient whose operands are so many times larger is summed by an op of its own.

# Meshes: exchanges

INTERLEAVES = (1, 2, 4)  # More chunks save little more of the bubble, and each is another section to plan.
MATMULS_AHEAD = 2  # That a collective runs beside if its tensor is brief. More would hold more whole tensors at once.
HANDOVER_SHARE = 0.25  # Of SRAM, for the rings of links and for gathered weights. The planner has not counted them.
OPS_PER_EFFORT = 50  # A graph of more is too dear to plan again, only to see whether plainer tactics are faster.

# RDUs: the search

CONTENDER = 1.3  # What is estimated to be further behind than this seldom wins, and is not timed.
PATIENCE = 3  # Rounds without a gain, after which few more come
LIKE_LENGTHS = 0.5  # In doublings: runs of ops so near in length have estimates that err alike.
KERNELS_PER_EFFORT = 100  # The clock times about so many in a tenth of a second.
SCHEMES_TIMED = 3  # For one section. The fastest is nearly always among the three best estimates.
MATTERS = 0.25  # Sites, places, routes and prefetches are solved for only where they take this share of a section,
MOST_SOLVED = 100  # and the first two for at most so many kernels, since that work grows faster than their count.

# RDUs: sections

FIRST_STORES = (0, 0.5, 0.75)  # Shares of each PMU: all for buffers, half, or most for tensors
MORE_STORES = (0.25, 0.625, 0.875, 0.9375)  # The last leaves a section little more than one tensor's room.
SHORT_SECTION = 40  # Ops. A longer one starts only where little crosses the cut, so that the work stays linear.
LONG_SECTION = 400  # A longer one saves few reconfigurations, and fills slowly.
NEAR_READER = 16  # Ops after its source. One that comes later is likely to lie in another section.
PERIODS = 192  # At which the sites that a section wants are counted. Fewer blur the steps in which kernels speed up.

# RDUs: tiles

ROW_TILES = (1, 4, 8, 16, 32, 64, 128, 256, *(4**power for power in range(5, 10)))  # Finer ones only save memory.
COLUMN_TILES = (8, 64, 512, 4096)  # Weights stream at the memory's pace, whatever the count.
MORE_TILES = ((2, 12, 24, 48, 96), (16, 32, 128, 256))  # Of rows and of columns, between those
ROUNDED_TILES = (8, 16, 32, 64)  # Few enough that a tile is about as long as a side of a PCU's array
USEFUL_TILES = 256  # More hide no more of a pipeline's fill.
MOST_TILES = 2**16  # Of one op, so that the clock stays quick
MOST_CHOICES = 8000  # Shapes of block, or orders of kernels, which one call of NumPy compares in milliseconds
PCU_CUTS = (40, 24, 8, 4)  # Ways to cut each factor among PCUs, from the longest on. Short ones have few.
LINK_HEADROOM = 1.3  # A patch's own traffic counts so many times, since other streams cross its links too.
FULL_ARRAYS = 4  # Blocks of a result for each PCU, with which cutting its sum among them gains nothing
SLOWDOWNS = (1, 1.04, 1.1, 1.2, 1.4, 1.7, 2.2, 3, 5, inf)  # Of the slowest kernel, whose sites then speed the fill

# RDUs: memory

OP_SHARE = 1 / 16  # Of a socket's SRAM, which one op or one buffer may hold, so that a dozen fit in a section
USABLE_SHARE = 0.85  # Of a memory, while the gaps and the rounding in it are not yet known
SLACK_TILES = 0.25  # For the latency of a route. It makes a double buffer a triple one.
TILES_UNDER_WAY = 3  # In such a buffer
BARRIER_SHARE = 0.75  # A reader that needs this much of its source before it starts waits for all before it.
SHORT_REDUCTION = 64  # Points. A smaller one is not worth a kernel of its own.
DEEP_SUM = 2048  # Terms. A PCU takes about a microsecond over so many, far longer than one more kernel adds.
CROSSING_SHARE = 0.25  # Of large results, which are taken to cross a cut, and so go to DRAM, before the cuts are known

# Meshes: shapes and placement

LARGEST_REGION = 60_000  # Cores. Counting the traffic of a larger one takes minutes.
LARGE_REGION = 20_000  # A larger one is dear to plan and to time, and so counts as slower
SMALLNESS = 0.15  # by this power of its size.
THINNEST_REGION = 5  # Its long side over its short one, in dies
MOST_REGIONS = 4096  # That are chosen, not pinned. Each has an executor of its own,
MOST_RUNS = 4096  # and each micro-batch is scheduled and timed on its own.
WAITING_SHARE = 0.3  # Of the ops, those that wait for the far end of their region
WAITING_CYCLES = 250  # And what each waits wherever its data is
LARGEST_HELD = 0.6  # Of the SRAM for data. A larger result goes to DRAM, and each of its readers waits for it.
PLAINNESS = 0.003  # A shape counts as slower by this power of its regions x micro-batches, which take longer to run.
SHAPES_RANKED = 2000
# As logarithms, how far a shape's closed form is out against its first plan, and that against the clock. By what is
# its own, what like shapes share, what all do, what pipelines do, and each of `Shape.shares`. Fitted on small models.
FORM_ERRORS = (0.03, 0.05, 0.3, 0.1, 0.15, 0.8, 0.3, 0.6)
ESTIMATE_ERRORS = (0.015, 0.03, 0.05, 0.05, 0.15, 0.12, 0.07, 0.05)
LEAST_SPREAD, SPREAD_OF_WAITS = 0.6, 1.0  # The first two of each are so many times that, by the share of all waits.
NETWORK_DOUBT = 2  # Times those. Among devices, much depends on which collectives a plan hides.
SHAPE_TRUST = 4  # In so many results, the model at hand says as much about the size of those errors.
SHAPE_LIKENESS = (8, 1, 4, 4, 4)  # In doublings of replicas, stages, samples, columns and rows: how near is alike
SHAPE_WORK = 9  # Op classes that may be planned for further shapes, for each second of --time-limit,
SHAPE_WORK_PER_OP = 0.4  # and for each op, since a deep model takes long to import and to emit anyway
MOST_SHAPE_WORK = 50  # For each second of --time-limit, however deep it is
MOST_REFUSALS = 4  # Of shapes that do not fit, before the model is refused
ROOMIER = 0.8  # Of the DRAM that such a shape seemed to need, the most that a later one may
FINALIST_WORK = 2  # Of improving, emitting and timing a plan, in first plans
WORTH_UNEQUAL = 0.1  # Of the slowest stage's time, what unequal regions must promise to save
PLACES_PER_REGION = 2  # That the ILP chooses among
REGIONS_PLACED = 24  # By the ILP. More lie along a chain, which it no longer improves in the time that it has.
PLACEMENT_WORK = 0.005  # For each second of --time-limit
