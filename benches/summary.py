#!/usr/bin/env python3
"""Sets the GPU times in run.py's output beside peers, floors and targets, as a table and a chart.

The GPU must be the first engine of each run, and the sizes the defaults. A job that was run more
than once gets its median. The peers were timed on an H100, so the comparison holds only there.
"""

import argparse
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    job: str
    label: str
    target: float
    floor: float
    peer: str
    peer_time: float | None


def vector_rows(job: str, label: str, peer: str, *figures: tuple[float, float]) -> list[Row]:
    """The figures are the targets, the floors and perhaps the peer's times, at both lengths."""
    targets, floors, *peers = figures
    return [
        Row(
            f"{job}-d{dim}",
            f"{label}, {dim}-d",
            targets[i],
            floors[i],
            peer,
            peers[0][i] if peers else None,
        )
        for i, dim in enumerate((128, 768))
    ]


# A floor is the time to move the input (N6: the edges) at 39 GB/s, or to multiply it at 690 TFLOPS.
UPLOAD, QUERIES, PRODUCT, SQUARE = (13, 79), (0.13, 0.79), (3.7, 22), (186, 1113)
ROWS = [
    Row("P1", "p99 of 320M rows", 90, 65, "cuDF", 499),
    Row("P2", "p99 in 64 groups", 150, 74, "cuDF", 1281),
    Row("P3", "p99 in 10,000 groups", 170, 82, "cuDF", 1227),
    Row("P4", "p99 in 1M groups", 300, 98, "cuDF", 1217),
    *vector_rows("N1", "exact search", "cuVS", (12, 29), PRODUCT, (223, 338)),
    *vector_rows("N2", "exact search, k = 1,000", "cuVS", (60, 100), PRODUCT, (787, 808)),
    *vector_rows("N3", "exact join, no index", "", (28, 100), UPLOAD),
    *vector_rows("N4", "graph", "cuVS", (350, 900), UPLOAD, (3913, 4956)),
    *vector_rows("N4a", "graph by NN-Descent", "cuVS", (1200, 2000), UPLOAD, (3913, 4956)),
    *vector_rows("N5", "exact graph", "", (900, 3000), SQUARE),
    Row("N6-geo", "exact graph, 2-d", 150, 10, "cuVS", 5566),
    *vector_rows("N7", "index build", "CAGRA", (400, 950), UPLOAD, (812, 1942)),
    *vector_rows("N8", "search", "CAGRA", (1.55, 6), QUERIES, (3.1, 16.3)),
    *vector_rows("N10", "search, recall 0.99", "CAGRA", (2.3, 9), QUERIES, (4.7, 28.1)),
    *vector_rows("N11", "search, k = 1,000", "CAGRA", (35, 70), QUERIES, (88, 199)),
    *vector_rows("N11a", "graph walk, k = 1,000", "CAGRA", (80, 200), QUERIES, (88, 199)),
    *vector_rows("N12", "search, 1% filter", "cuVS", (2.1, 5), QUERIES, (4.3, 19.8)),
    Row("B1-100", "100 trees, squared error", 600, 30, "XGBoost", 1551),
    Row("B1-500", "500 trees, squared error", 2400, 30, "XGBoost", 6514),
    Row("B2-100", "100 trees, logistic", 700, 30, "XGBoost", 1619),
    Row("B2-500", "500 trees, logistic", 2800, 30, "XGBoost", 6784),
    Row("B3", "predicting 1M rows", 12, 3, "XGBoost", 28),
]


def read_times(logs: list[Path]) -> dict[str, float]:
    times = defaultdict(list)
    for log in logs:
        for job, time in re.findall(r"^(\S+)(?: on gpu:)? +([\d.]+) ", log.read_text(), re.M):
            times[job].append(float(time))
    return {job: statistics.median(each) for job, each in times.items()}


def shown(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def print_table(timed: list[tuple[Row, float]]) -> None:
    print("| Job | | Ours | Target | Floor | Best peer | Speed-up |\n|---|---|--:|--:|--:|--:|--:|")
    for row, time in timed:
        target = shown(row.target) + (", missed" if time > row.target else "")
        peer = f"{row.peer} {shown(row.peer_time)}" if row.peer_time else ""
        gain = f"{row.peer_time / time:.1f}" if row.peer_time else ""
        cells = [row.job, row.label, shown(time), target, shown(row.floor), peer, gain]
        print(f"| {' | '.join(cells)} |")


def draw(timed: list[tuple[Row, float]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    gains = {f"{r.label} ({r.peer})": r.peer_time / time for r, time in timed if r.peer_time}
    figure = Figure(figsize=(8, 0.9 + 0.22 * len(gains)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="times as fast as the best peer, on an H100")
    colours = ["tab:blue" if gain >= 2 else "tab:orange" for gain in gains.values()]
    bars = axes.barh(list(gains), [gain - 1 for gain in gains.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{gain:.1f}" for gain in gains.values()], padding=2)
    axes.axvline(2, color="grey", linestyle=":")
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_ylim(len(gains), -1)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, help="files of run.py's output")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to write; needs matplotlib")
    arguments = parser.parse_args()
    times = read_times(arguments.logs)
    timed = [(row, times[row.job]) for row in ROWS if row.job in times]
    if not timed:
        parser.error("the logs hold no job that has a target")
    print_table(timed)
    if arguments.chart:
        draw(timed, arguments.chart)


if __name__ == "__main__":
    main()
