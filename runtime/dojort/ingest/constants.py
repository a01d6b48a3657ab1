"""The feed's figures, each marked published, derived or assumed. Sources:

[1] Tesla's TTPoE specification, revision 2.0, and its Linux model (github.com/teslamotors/ttpoe)
[2] Chips and Cheese, "Tesla's TTPoE at Hot Chips 2024: Replacing TCP for Low Latency Applications"
[3] Tesla's Hot Chips 34 slides on the Dojo system
[4] Zhu Yulong's report of Tesla AI Day 2022
"""

PAYLOAD_BYTES = 1024  # published [1]: 16 beats of 64 B
PACKET_BYTES = PAYLOAD_BYTES + 64  # derived from [1]: one header beat more; Ethernet's own gaps are left out
ID_COUNT = 2**32  # published [1]
WINDOW_BYTES = 10**6  # published [2] as "1 MB"; decimal units are assumed, which fit its 80 us at 100 Gb/s
WINDOW_PACKETS = WINDOW_BYTES // PACKET_BYTES  # derived; that the window holds headers too is assumed

CARD_BYTES_PER_SECOND = 100e9 / 8  # published [2]
PCIE_BYTES_PER_SECOND = 16 * 8e9 * 128 / 130 / 8  # derived: PCIe 3 x16 [2] is 16 lanes of 8 GT/s, coded 128b/130b
PROCESSOR_BYTES_PER_SECOND = 50e9  # published [4]: an interface processor's Ethernet
PROCESSORS_PER_TILE = 5  # published [3]

LATENCY_SECONDS = 2e-6  # assumed, one way: [2] says only "microsecond scale"
TIMEOUT_ROUND_TRIPS = 5  # assumed: [1] gives no timeouts for hardware
MOST_RETRIES = 1000  # assumed for hardware; published [1] for the Linux model
LINKS_PER_PROCESSOR = 512  # assumed likewise
