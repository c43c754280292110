#!/usr/bin/env python3
"""Builds a neighbour graph of two rings, and has SciPy tell them apart.

It needs the Python package and SciPy.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

import datafusion_cuda

ROWS = 20_000

rng = np.random.default_rng(0)
angle = rng.uniform(0, 2 * np.pi, ROWS)
radius = 1 + np.arange(ROWS) % 2 + rng.uniform(-0.1, 0.1, ROWS)
points = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])

table = datafusion_cuda.SessionContext().from_numpy(points)
edges = table.knn_graph("vector", "id", k=15, include_self=True).to_numpy()

graph = csr_array((edges["distance"], (edges["src"], edges["dst"])), shape=(ROWS, ROWS))
count, labels = connected_components(graph)
print(f"{count} components of {np.bincount(labels).tolist()} rows")
