"""Percentile benchmarks. Answers are checked by counting, in stock SQL, the rows below them."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pyarrow as pa

import workloads
from engines import Shell
from harness import DEVICES, Bench, Job, Options, Report, Table, require
from workloads import Array

ROWS = 320_000_000
CHECKED_GROUPS = 64
DEFAULT_CENTROIDS = 500


def jobs(options: Options) -> Iterator[Job | Report]:
    rows = options.rows or ROWS
    yield from targets(Data("latency", rows, options.seed), options.slow_peers)
    yield from sweep(rows, options.seed)
    yield from shapes(Data("shapes", rows // 4, options.seed))
    yield from grid(rows, options.seed)
    yield Report("startup", [], startup)
    for size in (10**power for power in range(9) if 10**power <= rows):
        values = partial(uniform, size, options.seed)
        table = Table(f"uniform_{size}", {"x": values})
        yield Report(f"accuracy-{size}", [table], partial(accuracy, table.name, values))


@dataclass(frozen=True)
class Data:
    """The `latency` workload (x, g64, g10k, g1m), and columns of other shapes."""

    name: str
    rows: int
    seed: int

    def table(self, *columns: str) -> Table:
        rows, seed = self.rows, self.seed
        x = partial(workloads.latencies, rows, seed)

        def keys(groups: int, offset: int) -> Array:
            return workloads.keys(rows, groups, seed + offset)

        def skewed(rng: np.random.Generator, n: int) -> Array:
            return (rng.zipf(1.7, n) - 1) % 100_000

        makers: dict[str, Callable[[], Array | pa.Array | pa.ChunkedArray]] = {
            "x": x,
            "g1": lambda: keys(1, 1),
            "g16": lambda: keys(16, 1),
            "g64": lambda: keys(64, 1),
            "g10k": lambda: keys(10_000, 2),
            "g1m": lambda: keys(1_000_000, 3),
            "name": lambda: service_names(keys(10_000, 2)),
            "g100": lambda: keys(100, 4),
            "y": lambda: workloads.latencies(rows, seed + 5),
            "weight": lambda: keys(100, 6) + 1,
            "x32": lambda: x().astype(np.float32),
            "millis": lambda: x().astype(np.int64),
            "nullable": lambda: pa.array(x(), mask=keys(5, 7) == 0),
            "rising": lambda: np.cumsum(x()),
            "skewed": lambda: workloads.fill((rows,), np.int32, seed + 8, skewed),
            "ordered": lambda: np.arange(rows, dtype=np.int32) // max(rows // 10_000, 1),
        }
        return Table(self.name, {column: makers[column] for column in columns})


def service_names(keys: Array) -> pa.ChunkedArray:
    names = pa.array([f"service-{key:05}" for key in range(10_000)])
    with ThreadPoolExecutor() as pool:
        parts = np.split(keys, range(1 << 20, len(keys), 1 << 20))
        return pa.chunked_array(pool.map(names.take, parts))


@dataclass(frozen=True)
class Query:
    """Percentiles of each of `values`, as the columns p0, p1 and so on."""

    data: Data
    keys: Sequence[str] = ()
    values: Sequence[str] = ("x",)
    fractions: Sequence[float] = (0.99,)
    beside: Sequence[str] = ()
    weight: str | None = None
    keep: tuple[str, str] | None = None
    """A column, and the rest of a FILTER condition on it."""
    centroids: int = DEFAULT_CENTROIDS
    source: str | None = None

    def job(self, name: str, target: str = "") -> Job:
        extra = [*filter(None, [self.weight]), *(self.keep or ())[:1]]
        table = self.data.table(*self.keys, *self.values, *extra)
        p = self.fractions[0] if len(self.fractions) == 1 else list(self.fractions)
        size = "" if self.centroids == DEFAULT_CENTROIDS else f", {self.centroids}"
        if self.weight:
            ours = [f"approx_percentile_weighted({{}}, {self.weight}, {p})"]
            stock = [f"approx_percentile_cont_with_weight({{}}, {self.weight}, {p})"]
            return Job(name, [table], self.sql(ours), self.check, target, self.sql(stock))
        ours = [f"approx_percentile({{}}, {p}{size})"]
        stock = [f"approx_percentile_cont({{}}, {each}{size})" for each in self.fractions]
        duckdb = None if self.source or size else self.sql([f"approx_quantile({{}}, {p})"])
        return Job(name, [table], self.sql(ours), self.check, target, self.sql(stock), duckdb)

    def sql(self, calls: Sequence[str]) -> str:
        keep = f" FILTER (WHERE {' '.join(self.keep)})" if self.keep else ""
        filled = [call.format(value) + keep for value in self.values for call in calls]
        columns = [*self.keys, *self.beside, *(f"{c} AS p{i}" for i, c in enumerate(filled))]
        grouping = f" GROUP BY {', '.join(self.keys)}" if self.keys else ""
        return f"SELECT {', '.join(columns)} FROM {self.source or self.data.name}{grouping}"

    def check(self, answer: pa.Table, bench: Bench, slack: float = 0) -> str:
        self.check_groups(answer, bench)
        rng = np.random.default_rng(self.data.seed)
        if self.keys:
            answer = answer.sort_by([(key, "ascending") for key in self.keys])
        # The first group is always checked: under skew it is the largest.
        picked = answer.take([0, *1 + rng.permutation(len(answer) - 1)[: CHECKED_GROUPS - 1]])
        worst = 0.0
        for column, value in enumerate(self.values):
            for index, p in enumerate(self.fractions, 1):
                estimate = f"p{column}" + (f"[{index}]" if len(self.fractions) > 1 else "")
                for row in bench.answer(
                    "stock", self.ranks(value, estimate), picked=picked
                ).to_pylist():
                    require(row["below"] is not None, "a group that has values gave NULL")
                    error = max(row["below"] / row["n"] - p, p - row["up_to"] / row["n"], 0)
                    bound = max(rank_bound(p, self.centroids, row["n"]), slack)
                    require(error <= bound, f"rank error {error:.3%} is over {bound:.3%} in {row}")
                    worst = max(worst, error / bound)
        return f"rank error {worst:.1%} of the bound"

    def check_groups(self, answer: pa.Table, bench: Bench) -> None:
        groups = distinct = 1
        if self.keys:
            groups = count_groups(bench, self.data.name, ", ".join(self.keys))
            distinct = len(answer.group_by(list(self.keys)).aggregate([]))
        require(len(answer) == distinct == groups, f"{len(answer)} rows for {groups} groups")

    def ranks(self, value: str, estimate: str) -> str:
        """For each picked group, its weight, and the weights below and up to its estimate."""
        weight, keys = self.weight or "1", ", ".join(self.keys)
        join = f"JOIN {self.data.name} USING ({keys})" if keys else f", {self.data.name}"
        return f"""
            SELECT sum({weight}) AS n,
                   sum(({value} < {estimate})::INT * {weight}) AS below,
                   sum(({value} <= {estimate})::INT * {weight}) AS up_to
            FROM picked {join}
            WHERE {value} IS NOT NULL AND {" ".join(self.keep or ["true"])}
            {f"GROUP BY {keys}" if keys else ""}"""


@cache
def count_groups(bench: Bench, table: str, keys: str) -> int:
    answer = bench.answer("stock", f"SELECT count(*) FROM (SELECT DISTINCT {keys} FROM {table})")
    return int(answer[0][0].as_py())


def rank_bound(p: float, centroids: int, rows: int) -> float:
    return 1.5 * math.pi * math.sqrt(p * (1 - p)) / centroids + 4 / centroids**2 + 2 / rows


def without_stock(job: Job) -> Job:
    return replace(job, stock=None)


def targets(data: Data, slow_peers: bool) -> Iterator[Job]:
    slow = (lambda job: job) if slow_peers or data.rows <= ROWS // 10 else without_stock
    p1 = Query(data).job("P1", "gpu 90, cpu 2x")
    p2 = Query(data, ["g64"]).job("P2", "gpu 150, cpu 2x")
    yield from (p1, p2)
    yield slow(Query(data, ["g10k"]).job("P3", "gpu 170, cpu 3x"))
    # Stock DataFusion does not finish this one.
    yield without_stock(Query(data, ["g1m"]).job("P4", "gpu 300, cpu 3x"))
    p5 = Query(data, ["name"], fractions=[0.5, 0.9, 0.99], beside=["count(*)", "avg(x)"])
    job = p5.job("P5", "twice stock, which here leaves the percentiles out")
    yield replace(job, stock=p5.sql([]))
    for job in (p1, p2):
        name, target = f"{job.name}-512M", "GPU 512 MB, host 1 GB"
        yield replace(job, name=name, target=target, stock=None, duckdb=None, memory_limit="512M")


def sweep(most_rows: int, seed: int) -> Iterator[Job]:
    for rows in (10**power for power in range(3, 9) if 10**power <= most_rows):
        data = Data(f"sweep_{rows}", rows, seed)
        for keys in ([], ["g64"], ["g10k"]):
            name = "-".join([f"P6-{rows}", *keys])
            job = Query(data, keys).job(name, "auto <= stock, and <= 1.2x the better device")
            job = replace(job, duckdb=None)
            yield without_stock(job) if keys == ["g10k"] and rows > 10**7 else job


def shapes(data: Data) -> Iterator[Job]:
    """Queries that nothing was tuned to. Stock DataFusion takes too long on many groups."""
    grouped = Query(data, ["g64"])
    yield replace(grouped, values=["x32"]).job("shape-float32")
    yield replace(grouped, values=["millis"]).job("shape-integers")
    yield replace(grouped, values=["nullable"]).job("shape-nulls")
    yield replace(grouped, values=["x", "y"]).job("shape-two-columns")
    yield replace(grouped, keep=("g100", "< 30")).job("shape-filter")
    yield replace(grouped, weight="weight").job("shape-weights")
    yield Query(data, values=["rising"]).job("shape-sorted-values")
    yield Query(data, ["ordered"]).job("shape-sorted-keys")
    yield without_stock(Query(data, ["skewed"]).job("shape-skew"))
    yield without_stock(Query(data, ["g64", "g100"]).job("shape-two-keys"))

    job = grouped.job("shape-rewritten")
    yield replace(job, sql=job.stock or "")

    copy = f"COPY (SELECT g64, x FROM {data.name}) TO 'x.parquet' OPTIONS (compression 'snappy')"
    job = replace(grouped, source="'x.parquet'").job("shape-parquet")
    yield replace(job, setup=[copy])

    digests = f"SELECT g64, g100, tdigest(x) AS digest FROM {data.name} GROUP BY g64, g100"
    two_keys = Query(data, ["g64", "g100"])
    tables = [data.table("g64", "g100", "x")]
    sql = f"SELECT g64, g100, tdigest_percentile(digest, 0.99) AS p0 FROM ({digests})"
    yield Job("shape-tdigest", tables, sql, two_keys.check)

    sql = (
        "SELECT g64, tdigest_percentile(tdigest_merge(digest), 0.99) AS p0 FROM digests GROUP BY 1"
    )
    store = f"CREATE OR REPLACE TABLE digests AS {digests}"
    yield Job(
        "shape-tdigest-merge", tables, sql, partial(grouped.check, slack=0.001), setup=[store]
    )


def grid(most_rows: int, seed: int) -> Iterator[Job]:
    """The sizes of cuDF's t-digest benchmark: groups, rows in each, and centroids."""
    for groups in (1, 16, 64):
        for millions in (1, 5):
            rows = groups * millions * 1_000_000
            data = Data(f"grid_{groups}_{millions}", rows, seed)
            for centroids in (1000, 10_000) if rows <= most_rows else ():
                query = Query(data, [f"g{groups}"], centroids=centroids)
                yield without_stock(query.job(f"grid-{groups}x{millions}M-{centroids}"))


def startup(bench: Bench) -> None:
    """What a new process pays before its first answer, with an empty and a warm kernel cache."""
    sql = "SELECT approx_percentile(sin(value), 0.99) FROM range(10000000) GROUP BY value % 64"
    start = time.perf_counter()
    with closing(Shell(bench.options.shell, bench.folder, {})) as shell:
        shell.run("SELECT 1")
        seconds = time.perf_counter() - start
    print(f"startup: {seconds * 1e3:.1f} ms to start the shell, register and answer SELECT 1")
    if "gpu" not in bench.engines:
        return
    cache = tempfile.mkdtemp(dir=bench.folder)
    environment = {"DATAFUSION_CUDA_CACHE_DIR": cache, "DATAFUSION_CUDA_DEVICE": "gpu"}
    for state, target in (("empty", "3,000 for compiling"), ("warm", "600")):
        with closing(Shell(bench.options.shell, bench.folder, environment)) as shell:
            added = shell.run(sql) - shell.run(sql)
        print(f"startup: a first query adds {added * 1e3:.0f} ms, cache {state}; target {target}")


def uniform(rows: int, seed: int) -> Array:
    return workloads.fill((rows,), np.float64, seed, lambda rng, n: rng.random(n))


def accuracy(table: str, values: Callable[[], Array], bench: Bench) -> None:
    """The worst distance from NumPy's quantile, at the deciles, p95 and p99 of uniform values."""
    fractions = [*(tenth / 10 for tenth in range(1, 10)), 0.95, 0.99]
    exact = np.quantile(np.sort(values()), fractions, overwrite_input=True)
    stock = ", ".join(f"approx_percentile_cont(x, {p})" for p in fractions)
    calls = {"stock": f"[{stock}]", "duckdb": f"approx_quantile(x, {fractions})"}
    errors = {}
    for engine in bench.engines:
        call = calls.get(engine, f"approx_percentile(x, {fractions})")
        estimates = bench.answer(engine, f"SELECT {call} FROM {table}")[0][0].as_py()
        errors[engine] = float(np.abs(estimates - exact).max())
    cells = "".join(f"{error:>9.1e}" for error in errors.values())
    print(f"{'error, ' + table.removeprefix('uniform_') + ' rows':<22}{cells}", flush=True)
    ours = max((error for engine, error in errors.items() if engine in DEVICES), default=0)
    peers = min((error for engine, error in errors.items() if engine not in DEVICES), default=1)
    # Two exact answers may still round differently.
    require(ours <= peers + 1e-15, "a peer is more accurate")
