#!/usr/bin/env python3
"""Builds a neighbour graph of two rings, and has SciPy tell them apart.

    python examples/graph_to_scipy.py [PATH OF THE SHELL]

It needs NumPy, SciPy and PyArrow.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

ROWS = 20_000
GRAPH = """
COPY (SELECT * FROM knn_graph('points.parquet', v, id, k => 15, include_self => true))
TO 'graph.parquet'
"""


def main(shell: str = "datafusion-cuda") -> None:
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, ROWS)
    radius = 1 + np.arange(ROWS) % 2 + rng.uniform(-0.1, 0.1, ROWS)
    points = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
    vectors = pa.FixedSizeListArray.from_arrays(points.ravel(), 2)

    with tempfile.TemporaryDirectory() as folder:
        table = pa.table({"id": np.arange(ROWS), "v": vectors})
        pq.write_table(table, Path(folder, "points.parquet"))
        subprocess.run(
            [shell, "-q", "-c", GRAPH], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        edges = pq.read_table(Path(folder, "graph.parquet"))

    src, dst, distance = (edges[name].to_numpy() for name in ("src", "dst", "distance"))
    count, labels = connected_components(csr_array((distance, (src, dst)), shape=(ROWS, ROWS)))
    print(f"{count} components of {np.bincount(labels).tolist()} rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
