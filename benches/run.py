#!/usr/bin/env python3
"""Generates the workloads, checks our answers, and prints our times beside peers and targets.

Times are warm medians, from tables in memory to collected results; a query of over a second runs
once. "stock" is DataFusion with cuda.rewrite = false. Memory is the peak above the input, and host
peaks are given for each device in turn. Targets are for an H100 and the default sizes.
"""

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

import boosting
import distance
import graph
import index
import neighbors
import percentile
import sweep
from engines import PARTITIONS
from harness import ENGINES, MB, Bench, Job, Options, Report, Table

CAPABILITIES = {
    "percentile": percentile.jobs,
    "distance": distance.jobs,
    "neighbors": neighbors.jobs,
    "index": index.jobs,
    "graph": graph.jobs,
    "boosting": boosting.jobs,
    "sweep": sweep.jobs,
}

# The engines that need a package, which may be missing.
PACKAGES = {"duckdb": "duckdb", "python": "datafusion_cuda"}

ROOT = Path(__file__).resolve().parent.parent
SHARED_MEMORY = Path("/dev/shm")
# Room for the largest table's files.
SCRATCH_BYTES = 16 << 30


def parse_arguments() -> argparse.Namespace:
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/datafusion-cuda"
    installed = [e for e in ENGINES if e not in PACKAGES or importlib.util.find_spec(PACKAGES[e])]
    usual = [engine for engine in installed if engine != "python"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", help="names, patterns such as 'P6-*', or capabilities (default: all)")
    add("--list", action="store_true", help="print the names of the chosen jobs")
    add("--engines", default=",".join(usual), help="default: %(default)s; there is also python")
    add("--shell", type=Path, default=built, help="default: %(default)s")
    add("--seed", type=int, default=0)
    add("--rows", type=int, help="rows of the main tables, in place of each workload's own")
    add("--runs", type=int, default=5, help="timed runs after the warm-up (default: %(default)s)")
    add("--slow-peers", action="store_true", help="also run peers that take over 20 seconds")
    arguments = parser.parse_args()
    arguments.engines = arguments.engines.split(",")
    if unknown := set(arguments.engines) - set(installed):
        parser.error(f"no engine {', '.join(unknown)}: choose from {', '.join(installed)}")
    if not arguments.list and not arguments.shell.is_file():
        parser.error(f"{arguments.shell} is missing: run cargo build --release, or give --shell")
    return arguments


def choose(patterns: Sequence[str], options: Options) -> list[Job | Report]:
    known = [(area, job) for area, jobs in CAPABILITIES.items() for job in jobs(options)]
    chosen: dict[str, Job | Report] = {}
    for pattern in patterns or ["*"]:
        found = {
            job.name: job for area, job in known if pattern == area or fnmatch(job.name, pattern)
        }
        if not found:
            sys.exit(f"no job matches {pattern}: see --list")
        chosen |= found
    return list(chosen.values())


def run_all(bench: Bench, jobs: Sequence[Job | Report]) -> None:
    """Loads a table before its first job, with every job's columns; drops it after its last."""
    for place, job in enumerate(jobs):
        for name in dict.fromkeys(table.name for table in job.tables):
            uses = [(i, t) for i, j in enumerate(jobs) for t in j.tables if t.name == name]
            if uses[0][0] == place:
                columns = {key: make for _, t in uses for key, make in t.columns.items()}
                users = [jobs[i] for i, _ in uses]
                for_duckdb = any(isinstance(user, Report) or user.duckdb for user in users)
                bench.load(Table(name, columns), for_duckdb)
        bench.run(job)
        needed = {table.name for later in jobs[place + 1 :] for table in later.tables}
        for name in {table.name for table in job.tables} - needed:
            bench.drop(name)


def main() -> None:
    args = parse_arguments()
    options = Options(
        args.shell.resolve(), args.engines, args.seed, args.rows, args.runs, args.slow_peers
    )
    jobs = choose(args.jobs, options)
    if args.list:
        print("\n".join(job.name for job in jobs))
        return
    roomy = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free >= SCRATCH_BYTES
    with (
        tempfile.TemporaryDirectory(dir=SHARED_MEMORY if roomy else None) as folder,
        closing(Bench(options, Path(folder))) as bench,
    ):
        version = bench.answer("stock", "SELECT version()")[0][0].as_py()
        peers = version + (f"; DuckDB {bench.duckdb.version}" if bench.duckdb else "")
        gpu = bench.status.get("gpu") or f"no GPU ({bench.status['reason']})"
        print(f"{gpu}; {PARTITIONS} cores; {peers}; seed {options.seed}")
        print(bench.heading(), flush=True)
        run_all(bench, jobs)
        pinned = bench.answer(
            "auto", "SELECT value FROM cuda_status() WHERE name = 'pinned_memory'"
        )
        print(f"pinned pool: {int(pinned[0][0].as_py()) / MB:.0f} MB")
    sys.exit(bench.failed)


if __name__ == "__main__":
    main()
