"""Graphs and components against SciPy's k-d tree."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

ROWS = 5000


def query(shell: Path, folder: Path, select: str) -> pa.Table:
    sql = f"COPY ({select}) TO 'answer.parquet'"
    subprocess.run([shell, "-q", "-c", sql], cwd=folder, check=True)
    return pq.read_table(folder / "answer.parquet")


@pytest.mark.parametrize(("dim", "radius"), [(2, 0.1), (3, 0.2), (8, 1.1)])
def test_against_a_tree(shell: Path, tmp_path: Path, dim: int, radius: float) -> None:
    rng = np.random.default_rng(dim)
    points, ids = rng.normal(100, 1, (ROWS, dim)), rng.permutation(ROWS)
    vectors = pa.FixedSizeListArray.from_arrays(points[ids].ravel(), dim)
    pq.write_table(pa.table({"id": ids, "v": vectors}), tmp_path / "points.parquet")
    tree = KDTree(points)

    graph = "knn_graph('points.parquet', v, id, k => 40, include_self => true)"
    edges = query(shell, tmp_path, f"SELECT * FROM {graph} ORDER BY src, rank")
    distances, nearest = tree.query(points, 40)
    assert np.array_equal(edges["dst"].to_numpy(), np.ravel(nearest))
    assert np.allclose(edges["distance"].to_numpy(), np.ravel(distances), rtol=1e-12, atol=0)

    groups = f"near_duplicates('points.parquet', v, id, radius => {radius})"
    found = query(shell, tmp_path, f"SELECT * FROM {groups} ORDER BY id")
    a, b = tree.query_pairs(radius, output_type="ndarray").T
    _, labels = connected_components(coo_array((np.ones(len(a)), (a, b)), shape=(ROWS, ROWS)))
    _, lowest, sizes = np.unique(labels, return_index=True, return_counts=True)
    assert 1 < len(sizes) < ROWS
    assert np.array_equal(found["cluster_id"].to_numpy(), lowest[labels])
    assert np.array_equal(found["cluster_size"].to_numpy(), sizes[labels])


def test_the_example(pytestconfig: pytest.Config) -> None:
    example = pytestconfig.rootpath / "examples/graph_to_scipy.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert printed == "2 components of [10000, 10000] rows\n"
