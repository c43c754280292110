#!/usr/bin/env python3
"""Times an index in the kernels crate, and with --faiss, faiss-cpu's at equal recall on the same
input and threads. kernels/benches/index.rs explains the cases."""

import argparse
import importlib
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import workloads
from workloads import Array

CARGO = ["cargo", "bench", "--quiet", "-p", "datafusion-cuda-kernels", "--bench", "index", "--"]
CASES = [
    "build",
    "search,recall=1",
    "search,recall=1,k=1000",
    "search",
    "search,recall=0.99",
    "search,k=1000",
    "search,pass=0.01",
    "search,queries=1",
    "search,queries=1,threads=64",
]
K, RECALL, CHECKED = 10, 0.95, 1000


def time_faiss(base: Array, queries: Array, description: str, knob: str) -> str:
    """Raises the knob until the recall is reached, and times all the queries."""
    faiss: Any = importlib.import_module("faiss")
    truth = faiss.knn(queries[:CHECKED], base, K)[1]
    start = time.perf_counter()
    index = faiss.index_factory(base.shape[1], description)
    index.train(base[:: max(1, len(base) // 160_000)].copy())
    index.add(base)
    built = time.perf_counter() - start
    setting, recall = 8, 0.0
    while recall < RECALL:
        setting += 1 + setting // 8
        faiss.ParameterSpace().set_index_parameter(index, knob, setting)
        found = index.search(queries[:CHECKED], K)[1]
        recall = float((found[:, :, None] == truth[:, None, :]).any(2).mean())
    times = []
    for _ in range(2):
        start = time.perf_counter()
        index.search(queries, K)
        times.append(time.perf_counter() - start)
    start = time.perf_counter()
    for query in queries[:200]:
        index.search(query[None], K)
    single = (time.perf_counter() - start) / 200
    return (
        f"{1e3 * min(times):9.3f} ms, recall {recall:.4f} at {knob} {setting}; "
        f"one query {1e3 * single:.3f} ms; built in {1e3 * built:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=CASES)
    add("--workloads", default="d128,d768")
    add("--rows", type=int, default=1_000_000)
    add("--seed", type=int, default=0)
    add("--faiss", nargs="+", default=[], help="factory strings, such as IVF4000,Flat or HNSW32")
    add("--program", type=Path, help="the built benchmark (default: cargo builds it)")
    args = parser.parse_args()
    for name in args.workloads.split(","):
        base, queries = workloads.vectors(name, args.rows, args.seed)
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, "base"), Path(folder, "queries")]
            base.tofile(files[0])
            queries.tofile(files[1])
            program = [args.program.resolve()] if args.program else CARGO
            subprocess.run([*program, *files, str(base.shape[1]), *args.cases], check=True)
        for description in args.faiss:
            knob = "efSearch" if description.startswith("HNSW") else "nprobe"
            result = time_faiss(base, queries, description, knob)
            print(f"{name} {f'faiss {description}':<42}{result}", flush=True)


if __name__ == "__main__":
    main()
