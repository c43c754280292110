#!/usr/bin/env python3
"""Writes scipy.slt, whose expected distances come from SciPy. It needs NumPy and SciPy."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.spatial import distance

Vector = NDArray[np.float64]

DIMS = (1, 3, 100, 4097)
LAYOUTS = (
    "List({})",
    "LargeList({})",
    "FixedSizeList(100, {})",
    "ListView({})",
    "LargeListView({})",
)
FLOATS = ("Float16", "Float32", "Float64")
INTEGERS = tuple(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
# Small integers, zero among them, which every element type holds exactly.
A, B = "(i * i * 7 + 3) % 11", "(i * i * i + 4 * i + 5) % 13"


def hellinger(a: Vector, b: Vector) -> float:
    return float(distance.euclidean(np.sqrt(a / a.sum()), np.sqrt(b / b.sum())) / np.sqrt(2))


def haversine(a: Vector, b: Vector) -> float:
    north, east = np.sin((a - b) / 2) ** 2
    return float(2 * np.arcsin(np.sqrt(north + np.cos(a[0]) * np.cos(b[0]) * east)))


METRICS: dict[str, Callable[[Vector, Vector], float]] = {
    "l2": distance.euclidean,
    "squared_l2": distance.sqeuclidean,
    "l1": distance.cityblock,
    "chebyshev": distance.chebyshev,
    "minkowski": lambda a, b: distance.minkowski(a, b, 2.5),
    "canberra": distance.canberra,
    "hellinger": hellinger,
    "cosine": distance.cosine,
    "correlation": distance.correlation,
    "jensen_shannon": distance.jensenshannon,
    "kl": stats.entropy,
    "bray_curtis": distance.braycurtis,
    "hamming": distance.hamming,
    "jaccard": lambda a, b: distance.jaccard(a != 0, b != 0),
    "dice": lambda a, b: distance.dice(a != 0, b != 0),
    "russell_rao": lambda a, b: distance.russellrao(a != 0, b != 0),
    "haversine": haversine,
    "bit_hamming": lambda a, b: np.unpackbits(a.astype(np.uint8) ^ b.astype(np.uint8)).sum(),
    "dot": lambda a, b: -np.dot(a, b),
}


def expected(metric: str, dim: int) -> str:
    i = np.arange(dim)
    a, b = ((i * i * 7 + 3) % 11).astype(float), ((i * i * i + 4 * i + 5) % 13).astype(float)
    with np.errstate(invalid="ignore"):
        value = float(METRICS[metric](a, b + (metric == "kl")))
    return "NULL" if np.isnan(value) else repr(value)


def near(found: str, tolerance: str) -> str:
    return f"coalesce(abs({found} - d) <= {tolerance} * abs(d), {found} IS NULL AND d IS NULL)"


def check(sql: str, rows: int) -> str:
    return f"query I\n{sql}\n----\n{rows}\n"


def metric_checks(metric: str) -> list[str]:
    dims = (2,) if metric == "haversine" else DIMS
    values = ", ".join(f"({dim}, {expected(metric, dim)})" for dim in dims)
    a, b = {"kl": ("a", "positive"), "bit_hamming": ("a::TINYINT[]", "b::TINYINT[]")}.get(
        metric, ("a", "b")
    )
    order = ", 2.5" if metric == "minkowski" else ""
    found = near(f"{metric}_distance({a}, {b}{order})", "1e-12")
    scalar = (
        f"SELECT count(*) FROM v JOIN (VALUES {values}) AS e(dim, d) USING (dim)\nWHERE {found}"
    )
    dim = 2 if metric == "haversine" else 100
    matrix = (
        f"WITH one AS (SELECT *, {expected(metric, dim)} AS d FROM v WHERE dim = {dim})\n"
        f"SELECT count(*) FROM pairwise_distances(one, {a}, one, {b}, dim, '{metric}'{order})\n"
        f"WHERE {near('distances[1]', '1e-4')}"
    )
    return [check(scalar, len(dims)), check(matrix, 1)]


def type_checks(element: str) -> str:
    casts = [
        f"arrow_cast(arrow_cast(a, 'List({element})'), '{it.format(element)}')" for it in LAYOUTS
    ]
    tests = "\n  AND ".join(f"squared_l2_distance({cast}, b) = d" for cast in casts)
    source = f"(SELECT *, {expected('squared_l2', 100)} AS d FROM v WHERE dim = 100 LIMIT 1)"
    return check(f"SELECT count(*) FROM {source}\nWHERE {tests}", 1)


def main() -> None:
    columns = {"a": A, "b": B, "positive": f"{B} + 1"}
    lists = ",\n  ".join(
        f"array_agg(({sql})::FLOAT ORDER BY i) AS {name}" for name, sql in columns.items()
    )
    dims = ", ".join(f"({dim})" for dim in (2, *DIMS))
    blocks = [
        "# Written by write_scipy.py. Each query counts the answers that agree with SciPy.\n",
        "statement ok\nSET datafusion.execution.batch_size = 8192\n",
        f"statement ok\nCREATE TABLE v AS SELECT dim,\n  {lists}\n"
        f"FROM (VALUES {dims}) AS d(dim) JOIN range({max(DIMS)}) AS r(i) ON i < dim GROUP BY dim\n",
        *(block for metric in METRICS for block in metric_checks(metric)),
        *(type_checks(element) for element in (*FLOATS, *INTEGERS)),
    ]
    Path(__file__).with_name("scipy.slt").write_text("\n".join(blocks))


if __name__ == "__main__":
    main()
