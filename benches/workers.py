#!/usr/bin/env python3
"""Counts the bytes that cross the network in a percentile query and in two searches, with workers
on this host. The counts do not depend on the device."""

import argparse
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import workloads

GROUP_ROWS = 32_000
ROW_GROUPS = 192
UNITS = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30}
MATCHES = "SELECT query_id, match_id, rank, distance FROM knn_join('queries.parquet', v, {}, v{})"
JOBS = {
    "percentiles": "SELECT g, approx_percentile(x, 0.99) FROM 'latency.parquet' GROUP BY g",
    "exact search": MATCHES.format("'base.parquet'", ""),
    "index search": MATCHES.format("ix", ", recall => 0.95"),
}


def write_inputs(folder: Path, args: argparse.Namespace) -> None:
    rows = args.groups * GROUP_ROWS
    tables = {
        "latency": {"x": workloads.latencies(rows, 0), "g": workloads.keys(rows, args.groups, 0)}
    }
    base, queries = workloads.vectors(args.vectors, args.rows, 0)
    for name, x in [("base", base), ("queries", queries)]:
        tables[name] = {"id": np.arange(len(x)), "v": workloads.vector_column(x)}
    for name, columns in tables.items():
        table = pa.table(columns)
        size = -(-len(table) // ROW_GROUPS)
        pq.write_table(table, folder / f"{name}.parquet", size, use_dictionary=False)


@contextmanager
def worker(shell: Path) -> Iterator[str]:
    with subprocess.Popen([shell, "--worker", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[0]
        finally:
            process.kill()


def megabytes(plan: str, operator: str) -> float:
    """What the plan's operators of one kind received from other processes."""
    sizes = re.findall(rf"{operator}.*?bytes_transferred=([\d.]+) (\w+)", plan)
    return sum(float(size) * UNITS[unit] for size, unit in sizes) / 1e6


def measure(shell: Path, folder: Path, workers: int, rows: int) -> None:
    with ExitStack() as stack:
        urls = ",".join(stack.enter_context(worker(shell)) for _ in range(workers))

        def run(sql: str) -> str:
            command = [str(shell), "--workers", urls, "-q", "--format", "csv", "-c", sql]
            environment = os.environ | {"DATAFUSION_CUDA_DISTRIBUTE": "always"}
            return subprocess.check_output(command, cwd=folder, env=environment, text=True)

        index = f"CREATE EXTERNAL TABLE ix STORED AS VECTOR_INDEX LOCATION 'ix-{workers}'"
        source = "'from' 'SELECT * FROM ''base.parquet'''"
        run(f"{index} OPTIONS ({source}, 'segment_rows' '{-(-rows // workers)}')")
        for name, sql in JOBS.items():
            plan = run(f"{index}; EXPLAIN ANALYZE {sql}")
            kinds = ["NetworkBroadcastExec", "NetworkShuffleExec", "NetworkCoalesceExec"]
            sizes = [megabytes(plan, kind) for kind in kinds]
            cells = " | ".join(f"{size:.3f}" for size in [*sizes, sum(sizes)])
            print(f"| {name} | {workers} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shell", type=Path, default=Path("target/release/datafusion-cuda"))
    add("--workers", type=int, nargs="+", default=[3, 16])
    add("--groups", type=int, default=10_000, help=f"of {GROUP_ROWS:,} rows each")
    add("--rows", type=int, default=1_000_000, help="of the base")
    add("--vectors", default="d128", choices=workloads.VECTORS)
    args = parser.parse_args()
    print("| Job | Workers | Broadcast MB | Shuffled MB | Gathered MB | All MB |")
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), args)
        for workers in args.workers:
            measure(args.shell.resolve(), Path(folder), workers, args.rows)


if __name__ == "__main__":
    main()
