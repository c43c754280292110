#!/usr/bin/env python3
"""Times graphs in the kernels crate, and then PyNNDescent on the same input, if it is installed.

RAYON_NUM_THREADS and NUMBA_NUM_THREADS set the threads of each."""

import argparse
import importlib
import importlib.util
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import workloads
from workloads import Array

CARGO = ["cargo", "bench", "--quiet", "-p", "datafusion-cuda-kernels", "--bench", "graph", "--"]
K = 32
CHECKED_ROWS = 1000


def recall(base: Array, found: Array) -> float:
    """Each row's list starts with the row itself."""
    sample = np.arange(0, len(base), -(-len(base) // CHECKED_ROWS))
    scores = np.einsum("ij,ij->i", base, base) - (2 * base[sample]) @ base.T
    truth = np.argpartition(scores, K, axis=1)[:, : K + 1]
    pairs = zip(found[sample], truth, strict=True)
    return float(np.mean([(len(np.intersect1d(a, b)) - 1) / K for a, b in pairs]))


def time_pynndescent(base: Array, rounds: list[int]) -> None:
    descent = importlib.import_module("pynndescent").NNDescent
    descent(base[:5000], n_neighbors=K + 1, random_state=0)  # compiles
    for count in rounds:
        start, spent = time.perf_counter(), time.process_time()
        found, _ = descent(base, n_neighbors=K + 1, n_iters=count, random_state=0).neighbor_graph
        seconds, spent = time.perf_counter() - start, time.process_time() - spent
        print(
            f"PyNNDescent, {count} rounds: {1e3 * seconds:.0f} ms ({1e3 * spent:.0f} of CPU time), "
            f"recall {recall(base, found):.3f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    default = [f"gpu:nn_descent:l2:{K}:0.95:{precision}" for precision in ("fp16", "fp32")]
    add("cases", nargs="*", default=default, help="DEVICE:ALGORITHM:METRIC:K:RECALL:PRECISION")
    add(
        "--workloads",
        default="d128,d768",
        help="a number stands for rows like d128's of that length",
    )
    add("--rows", type=int, default=1_000_000)
    add("--seed", type=int, default=0)
    add("--peer-rounds", type=int, nargs="*", default=[], help="PyNNDescent's n_iters")
    add("--program", type=Path, help="the built benchmark (default: cargo builds it)")
    args = parser.parse_args()
    for name in args.workloads.split(","):
        if name.isdigit():
            base = workloads.manifold(
                args.rows, int(name), min(int(name), 20), args.seed, unit=False
            )
        else:
            base = workloads.vectors(name, args.rows, args.seed)[0]
        with tempfile.NamedTemporaryFile() as file:
            base.tofile(file.name)
            program = [args.program.resolve()] if args.program else CARGO
            spent = os.times().children_user + os.times().children_system
            subprocess.run([*program, file.name, str(base.shape[1]), *args.cases], check=True)
            spent = os.times().children_user + os.times().children_system - spent
            print(f"{1e3 * spent:.0f} ms of CPU time in all, loading and checking included")
        if args.peer_rounds and importlib.util.find_spec("pynndescent"):
            time_pynndescent(base, args.peer_rounds)


if __name__ == "__main__":
    main()
