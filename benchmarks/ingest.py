"""The modelled time for a 1.7 GB tensor to reach a tile, which replaces results/ingest.md.

python -m benchmarks.ingest
"""

import time

from benchmarks import pages
from dojort.ingest import simulate

SIZE = 1_700_000_000
LOSSES = (0, 1e-4, 1e-3, 1e-2)

if __name__ == "__main__":
    rows = []
    for hosts in (1, 2, 4, 8, 16, 20, 32, 64):
        results = [simulate(SIZE, hosts, loss) for loss in LOSSES]
        assert all(result.simulated_bytes == SIZE for result in results), "the table is meant to hold whole runs"
        cells = (f"{each.seconds * 1e3:.1f} ms, {each.goodput_bytes_per_second / 1e9:.1f} GB/s" for each in results)
        rows.append([str(hosts), *cells])
    print(text := pages.table(["Hosts", "No loss", *(f"{loss:.2%} lost" for loss in LOSSES[1:])], rows))
    pages.write_results("ingest", text)
    for size, loss in ((SIZE, 0), (SIZE, 1e-2), (10**15, 0), (10**15, 1e-2)):
        started = time.process_time()
        simulate(size, 64, loss)
        print(f"{size:.1e} bytes from 64 hosts at a loss of {loss}: {time.process_time() - started:.3f} s of CPU")
