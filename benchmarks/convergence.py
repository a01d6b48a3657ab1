"""Trains examples/train_spirals.py at each precision, and rewrites results/convergence.md.

python -m benchmarks.convergence
"""

from benchmarks import pages
from examples.train_spirals import train


def main() -> None:
    rows = []
    for precision in ("fp32", "bf16", "cfp8"):
        first, last, accuracy = train(precision)
        rows.append([precision, f"{first:.3f}", f"{last:.3f}", f"{accuracy:.2%}"])
    print(text := pages.table(["Precision", "First loss", "Mean of the last 20", "Accuracy"], rows))
    pages.write_results("convergence", text)


if __name__ == "__main__":
    main()
