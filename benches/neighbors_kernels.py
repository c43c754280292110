#!/usr/bin/env python3
"""Times the exact search in the kernels crate, with the base already on the device, and then
faiss-cpu on the same input and threads, if it is installed."""

import argparse
import importlib
import importlib.util
import subprocess
import tempfile
import time
from pathlib import Path

import workloads
from workloads import Array

CARGO = ["cargo", "bench", "--quiet", "-p", "datafusion-cuda-kernels", "--bench", "neighbors", "--"]


def time_faiss(base: Array, queries: Array, k: int) -> float:
    index = importlib.import_module("faiss").IndexFlatL2(base.shape[1])
    index.add(base)
    index.search(queries[:100], k)
    start = time.perf_counter()
    index.search(queries, k)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=["gpu:l2:10", "gpu:l2:1000"], help="DEVICE:METRIC:K")
    add("--workloads", default="d128,d768")
    add("--rows", type=int, default=1_000_000)
    add("--queries", type=int, default=workloads.QUERIES)
    add("--seed", type=int, default=0)
    add("--program", type=Path, help="the built benchmark (default: cargo builds it)")
    args = parser.parse_args()
    for name in args.workloads.split(","):
        base, queries = workloads.vectors(name, args.rows, args.seed)
        queries = queries[: args.queries]
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, "base"), Path(folder, "queries")]
            base.tofile(files[0])
            queries.tofile(files[1])
            program = [args.program.resolve()] if args.program else CARGO
            subprocess.run([*program, *files, str(base.shape[1]), *args.cases], check=True)
        for case in args.cases:
            if case.startswith("cpu:l2:") and importlib.util.find_spec("faiss"):
                k = int(case.removeprefix("cpu:l2:"))
                print(
                    f"{name} {f'faiss:l2:{k}':<20}{1e3 * time_faiss(base, queries, k):8.1f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    main()
