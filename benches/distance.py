"""Distance benchmarks. Answers are checked against SciPy, in double precision."""

import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
from scipy.spatial.distance import cdist
from scipy.special import rel_entr

import workloads
from engines import BATCH_ROWS, Shell, quoted
from harness import Bench, Job, Options, Report, Table, require
from workloads import Array

ROWS = 1_000_000
MATRIX_ROWS = 16_384
METRIC_ROWS = 50_000
CHECKED_ROWS = 3

# Ours, SciPy's and SimSIMD's names.
NAMES = (
    ("l2", "euclidean", "euclidean"),
    ("squared_l2", "sqeuclidean", "sqeuclidean"),
    ("l1", "cityblock", None),
    ("chebyshev", "chebyshev", None),
    ("minkowski", "minkowski", None),
    ("canberra", "canberra", None),
    ("hellinger", None, None),
    ("cosine", "cosine", "cosine"),
    ("correlation", "correlation", None),
    ("jensen_shannon", "jensenshannon", "jensenshannon"),
    ("kl", None, "kullbackleibler"),
    ("bray_curtis", "braycurtis", None),
    ("hamming", "hamming", None),
    ("jaccard", "jaccard", None),
    ("dice", "dice", None),
    ("russell_rao", "russellrao", None),
    ("haversine", None, None),
    ("bit_hamming", None, "hamming"),
    ("dot", None, "dot"),
)
ORDER = 2.5
FORMS = ("v", "sparse", "point", "bytes")


def jobs(options: Options) -> Iterator[Job | Report]:
    rows = options.rows or ROWS
    for name in ("d128", "d768"):
        yield scan(Vectors(name, rows, options.seed))
    weights = Weights(min(rows, MATRIX_ROWS), options.seed)
    for metric in ("l2", "cosine", "l1"):
        yield matrix(weights, metric)
    many = Weights(rows, options.seed)
    for metric in ("l2", "canberra", "kl", "jensen_shannon"):
        yield total(many, metric)
    few = Weights(min(rows, METRIC_ROWS), options.seed)
    yield Report("metrics", [], partial(one_thread, few))


def reference(metric: str, query: Array, rows: Array) -> Array:
    """SciPy's distances from one vector, or NumPy's where SciPy has none."""
    if metric == "bit_hamming":
        return np.asarray(np.bitwise_count(query ^ rows).sum(1))
    name = next(scipy for ours, scipy, _ in NAMES if ours == metric)
    if metric in ("jaccard", "dice", "russell_rao"):
        return np.asarray(cdist(query[None] != 0, rows != 0, name)[0])
    a, b = query.astype(np.float64), rows.astype(np.float64, copy=False)
    if name:
        return np.asarray(
            cdist(a[None], b, name, **({"p": ORDER} if name == "minkowski" else {}))[0]
        )
    if metric == "dot":
        return np.asarray(-np.einsum("ij,j->i", b, a))
    if metric == "haversine":
        north, east = (np.sin((a - b) / 2) ** 2).T
        return np.asarray(2 * np.arcsin(np.sqrt(north + np.cos(a[0]) * np.cos(b[:, 0]) * east)))
    a, b = a / a.sum(), b / b.sum(1, keepdims=True)
    if metric == "kl":
        return np.asarray(rel_entr(a, b).sum(1))
    return np.asarray(cdist(np.sqrt(a[None]), np.sqrt(b))[0] / np.sqrt(2))


def in_parts(metric: str, query: Array, rows: Array) -> Array:
    parts = np.array_split(rows, len(rows) // METRIC_ROWS + 1)
    return np.concatenate([reference(metric, query, part) for part in parts])


def judge(found: Array, exact: Array, tolerance: float) -> str:
    error = float((np.abs(found - exact) / np.maximum(np.abs(exact), 1e-3)).max())
    require(error <= tolerance, f"relative error {error:.1e} is over {tolerance}")
    return f"relative error {error:.0e}"


def call(metric: str, query: Array, column: str) -> str:
    order = f", {ORDER}" if metric == "minkowski" else ""
    return f"{metric}_distance({query.tolist()}, {column}{order})"


@dataclass(frozen=True)
class Vectors:
    name: str
    rows: int
    seed: int

    @cached_property
    def values(self) -> tuple[Array, Array]:
        return workloads.vectors(self.name, self.rows, self.seed)

    def table(self) -> Table:
        def vectors() -> pa.Array:
            return workloads.vector_column(self.values[0])

        return Table(self.name, {"id": lambda: np.arange(self.rows), "v": vectors})


def scan(data: Vectors) -> Job:
    """DataFusion's own function, as its users write it."""
    query = workloads.vectors(data.name, 0, data.seed)[1][0]
    literal = str(query.tolist())
    sql = f"SELECT id FROM {data.name} ORDER BY array_distance(v, {{}}) LIMIT 10"

    def check(answer: pa.Table, _: Bench) -> str:
        nearest = np.argsort(in_parts("l2", query, data.values[0]))[:10]
        require(answer["id"].to_pylist() == nearest.tolist(), "these are not the nearest rows")
        return "exact"

    ours, duckdb = sql.format(literal), sql.format(f"{literal}::FLOAT[{len(query)}]")
    return Job(f"D2-{data.name}", [data.table()], ours, check, "auto 13x stock", ours, duckdb)


@dataclass(frozen=True)
class Weights:
    """Uniform rows of 256 values that sum to 1, and the forms of them that some metrics need."""

    rows: int
    seed: int

    @cached_property
    def query(self) -> Array:
        return self.draw(np.random.default_rng(self.seed), 1)[0, :].astype(np.float32)

    @cached_property
    def values(self) -> Array:
        return workloads.fill((self.rows, 256), np.float32, self.seed + 1, self.draw, 1 << 14)

    @staticmethod
    def draw(rng: np.random.Generator, rows: int) -> Array:
        x = rng.random((rows, 256)) + 1e-6
        return np.asarray(x / x.sum(1, keepdims=True))

    @staticmethod
    def form(column: str, x: Array) -> Array:
        forms: dict[str, Callable[[], Array]] = {
            "v": lambda: x,
            "sparse": lambda: x * (x > 1 / 256),
            "point": lambda: x[..., :2] * 100,
            "bytes": lambda: (x * 32_000).astype(np.uint8),
        }
        return forms[column]()

    def table(self, *columns: str) -> Table:
        def make(column: str) -> pa.Array:
            return workloads.vector_column(self.form(column, self.values))

        makers = {column: partial(make, column) for column in columns}
        return Table(f"weights_{self.rows}", {"id": lambda: np.arange(self.rows), **makers})


def matrix(data: Weights, metric: str) -> Job:
    """The whole matrix reaches the host; a few of its rows are kept."""
    table = data.table("v")
    source = f"pairwise_distances({table.name}, v, {table.name}, v, id, metric => '{metric}')"
    sql = f"SELECT id, distances FROM {source} WHERE id % {data.rows // CHECKED_ROWS + 1} = 0"

    def check(answer: pa.Table, _: Bench) -> str:
        require(len(answer) == CHECKED_ROWS, f"{len(answer)} rows")
        exact = [reference(metric, data.values[i], data.values) for i in answer["id"].to_pylist()]
        return judge(np.array(answer["distances"].to_pylist()), np.array(exact), 1e-4)

    return Job(f"matrix-{metric}", [table], sql, check)


def total(data: Weights, metric: str) -> Job:
    """A scalar function over a whole table: this shows where the GPU pays."""
    table = data.table("v")
    distance = call(metric, data.query, "v")
    sql = f"SELECT id, {distance} AS d FROM {table.name} ORDER BY d LIMIT 100"

    def check(answer: pa.Table, _: Bench) -> str:
        exact = reference(metric, data.query, data.values[answer["id"].to_numpy()])
        return judge(answer["d"].to_numpy(), exact, 1e-12)

    return Job(f"scalar-{metric}", [table], sql, check, "auto <= 1.2x the better device")


def one_thread(data: Weights, bench: Bench) -> None:
    """Every scalar function on one CPU thread, beside SciPy and, if it is installed, SimSIMD."""
    rows = pa.table({name: make() for name, make in data.table(*FORMS).columns.items()})
    path = bench.folder / "metrics.arrow"
    with pa.ipc.new_file(str(path), rows.schema) as writer:
        writer.write_table(rows, BATCH_ROWS)
    with closing(Shell(bench.options.shell, bench.folder, {})) as shell:
        shell.set({"cuda.device": "cpu", "datafusion.execution.target_partitions": 1})
        shell.run(f"CREATE TABLE t AS SELECT * FROM {quoted(path)}")
        compare(data, shell, bench.options.runs)


def compare(data: Weights, shell: Shell, runs: int) -> None:
    simsimd = importlib.import_module("simsimd") if importlib.util.find_spec("simsimd") else None
    columns = dict.fromkeys(("hamming", "jaccard", "dice", "russell_rao"), "sparse")
    columns |= {"haversine": "point", "bit_hamming": "bytes"}

    def nanos(run: Callable[[], object]) -> float:
        def once() -> float:
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

        return statistics.median(once() for _ in range(runs)) * 1e9 / data.rows

    print(f"{'ns a pair, one thread':<22}{'ours':>9}{'SciPy':>9}{'SimSIMD':>9}")
    for metric, _, simd_name in NAMES:
        column = columns.get(metric, "v")
        query, rows = data.form(column, data.query), data.form(column, data.values)
        # As text, the vector costs the planner one literal and not 256.
        distance = call(metric, query, column)
        distance = distance.replace("[", "to_vector('[").replace("]", "]')")
        if metric == "bit_hamming":
            distance = f"bit_hamming_distance(X'{query.tobytes().hex()}', {column})"
        answer = shell.fetch(f"SELECT {distance} FROM t ORDER BY id")
        accuracy = judge(answer[0].to_numpy(), reference(metric, query, rows), 1e-12)

        ours = nanos(partial(shell.run, f"SELECT sum({distance}) AS total FROM t"))
        wide = rows if metric == "bit_hamming" else rows.astype(np.float64)
        cells = f"{ours:>9.0f}{nanos(partial(reference, metric, query, wide)):>9.0f}"
        if simsimd and simd_name:
            dtype = ["bin8"] if metric == "bit_hamming" else []
            cells += f"{nanos(partial(getattr(simsimd, simd_name), query, rows, *dtype)):>9.0f}"
        print(f"{metric:<22}{cells:<27}  {accuracy}", flush=True)
