"""tdigest_to_bytes and tdigest_from_bytes against Apache DataSketches, which reads Java's format.

DataSketches is compared by rank, as its own quantiles are loose.
"""

import json
import struct
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasketches import tdigest_double

FRACTIONS = [0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999]
JAVA_HEADER = struct.Struct(">idddi")
"""The code 1, min, max, compression and the number of centroids. Weights and means follow."""

Values = npt.NDArray[np.float64]


def first_row(shell: Path, folder: Path, table: dict[str, Any], select: str) -> dict[str, Any]:
    pq.write_table(pa.table(table), folder / "t.parquet")
    command = [str(shell), "-q", "--format", "json", "-c", f"SELECT {select} FROM 't.parquet'"]
    rows: list[dict[str, Any]] = json.loads(subprocess.check_output(command, cwd=folder))
    return rows[0]


def latencies(rows: int) -> Values:
    return np.random.default_rng(rows).lognormal(3, 1.5, rows)


def our_bytes(shell: Path, folder: Path, values: Values, centroids: int = 500) -> bytes:
    select = f"tdigest_to_bytes(tdigest(x, {centroids})) AS hex"
    return bytes.fromhex(first_row(shell, folder, {"x": values}, select)["hex"])


def as_java(sketch: tdigest_double) -> bytes:
    """DataSketches writes only its own layout, so its centroids are moved into Java's."""
    sketch.compress()
    native = sketch.serialize()
    count, _, low, high = struct.unpack_from("<IIdd", native, 8)
    centroids = struct.iter_unpack("<dQ", native[32 : 32 + 16 * count])
    body = b"".join(struct.pack(">dd", weight, mean) for mean, weight in centroids)
    return JAVA_HEADER.pack(1, low, high, sketch.k, count) + body


@pytest.mark.parametrize("rows", [1, 2, 400, 2_000_000])
def test_datasketches_reads_our_bytes(shell: Path, tmp_path: Path, rows: int) -> None:
    values = latencies(rows)
    sketch = tdigest_double.deserialize(our_bytes(shell, tmp_path, values))
    assert sketch.get_total_weight() == rows
    assert (sketch.get_min_value(), sketch.get_max_value()) == (values.min(), values.max())
    ranks = [sketch.get_rank(value) for value in np.quantile(values, FRACTIONS)]
    assert ranks == pytest.approx(FRACTIONS, abs=0.0005 + 1 / rows)


@pytest.mark.parametrize("centroids", [10, 500, 10_000])
@pytest.mark.parametrize("ties", [False, True])
def test_our_bytes_keep_javas_rules(
    shell: Path, tmp_path: Path, centroids: int, ties: bool
) -> None:
    values = latencies(500_000).round(1 if ties else 20)
    data = our_bytes(shell, tmp_path, values, centroids)
    code, _, _, compression, count = JAVA_HEADER.unpack_from(data)
    weights, means = np.frombuffer(data, ">f8", offset=JAVA_HEADER.size).reshape(count, 2).T
    assert code == 1
    assert count <= 2 * compression + 10
    assert (np.diff(means) >= 0).all()
    assert weights.sum() == len(values)
    # Merging splits gaps, so the means of their rows are estimates.
    assert np.average(means, weights=weights) == pytest.approx(values.mean(), rel=1e-4)


def test_we_read_and_merge_their_digests(shell: Path, tmp_path: Path) -> None:
    values = latencies(300_000)
    digests = []
    for part in np.split(values, 3):
        sketch = tdigest_double(500)
        sketch.update(part)
        digests.append(as_java(sketch))
    merged = "tdigest_merge(tdigest_from_bytes(b))"
    select = (
        f"tdigest_count({merged}) AS n, tdigest_percentile({merged}, {[0, *FRACTIONS, 1]}) AS v"
    )
    row = first_row(shell, tmp_path, {"b": digests}, select)
    low, *estimates, high = row["v"]
    assert (row["n"], low, high) == (len(values), values.min(), values.max())
    ranks = [(values < estimate).mean() for estimate in estimates]
    assert ranks == pytest.approx(FRACTIONS, abs=0.002)
