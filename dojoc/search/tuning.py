"""Every constant that tunes a search. They change how well and how soon a model is mapped, never what it computes."""

from math import inf

# Both mappers

SLIGHT = 0.01  # A share of time that is not worth a decision, and the gap at which a solver stops
WORTH_A_ROUND = 0.02  # The share of the time that a round of the search must save for another to follow
ROUNDS = 3  # After the first
SURPRISE = 0.03  # By which a measured time may exceed its estimate before the estimates are corrected
CORRECTIONS = 2
WIDENINGS = (0, 2, 6)  # Beyond the relaxation's support, each integer solve admits so many more options for each node.
PIVOTS_PER_EFFORT = 20_000  # Of the simplex method, for each second of --time-limit

# Meshes: proposals

SPLITS_WEIGHED = 128  # Of an op's thousands, a rough score leaves so many to be estimated.
SPLITS_PROPOSED = 3  # By each proposer, for each op
CLASSES_WEIGHED = 8  # The heaviest op classes choose the mesh. Four times as many rank the global shardings.
GLOBAL_SHARDINGS = 10
FACTORS_TRIED = 4  # The largest of an op, and the most widespread groups of dimensions
SRAM_SHARES = (inf, 0.9, 0.45, 0.15, 0.04)  # Each split is offered with the fastest loops within each of these.
LARGE_SHARE = 0.25  # Of all SRAM: a larger tensor is expected to come from DRAM.
WORTH_REFINING = 0.002  # The share of the step for which an op class must wait

# Meshes: estimates

CONTENTION = 0.25  # Of an early transfer's time, what still shows: it slows others, and may find no room to start.
ROOM_TO_LEAD = 0.15  # A buffer of more than this share of SRAM is unlikely to find room before its op.
TYPICAL_TRIPS = 6  # Of loops that are yet to be chosen
ROOFLINE_EFFICIENCY = 0.7  # The share of the roofline that large tiles reach

# Meshes: memory

SRAM_PLANNED = 0.96  # The rest is for the gaps between buffers.
MORE_ROOM = 0.12  # The further share of SRAM that is left for early fetches, when a plan proves slow without it
LARGEST_RESULT = 0.75  # Of SRAM. A larger one leaves its readers no room, and the relaxation would keep a fraction.
RESIDENCE_STEP = 0.03  # Of SRAM, between the options for how many of a class's tensors stay in it
