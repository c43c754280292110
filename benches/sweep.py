"""Vector queries on inputs that nothing was tuned to: other lengths, types, layouts and k."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

import workloads
from harness import Bench, Job, Options, Table, require
from workloads import Array

VALUES = 64_000_000
MOST_ROWS = 1_000_000
QUERIES = 1_000
CHECKED_QUERIES = 4
# The H100's host stages pageable memory, and its tensor cores multiply halves, at these rates.
BYTES_A_MS = 39e6
FLOPS_A_MS = 650e9


@dataclass(frozen=True)
class Data:
    dim: int
    rows: int
    seed: int
    form: str = "float32"
    """A NumPy type, or one of list, nulls, batches and parquet."""

    @property
    def name(self) -> str:
        return f"{self.form}_{self.rows}x{self.dim}"

    def column(self, side: int) -> pa.Array:
        x = vectors(self)[side]
        if self.form not in ("list", "nulls"):
            return workloads.vector_column(x)
        present = self.is_present(len(x)) | bool(side)
        offsets = np.concatenate([[0], np.cumsum(present)]).astype(np.int32) * self.dim
        return pa.ListArray.from_arrays(offsets, x[present].reshape(-1), mask=pa.array(~present))

    def is_present(self, rows: int) -> Array:
        return np.asarray((np.arange(rows) % 10 != 3) | (self.form != "nulls"))

    def job(self, name: str, sql: str, queries: Array, k: int, is_graph: bool = False) -> Job:
        """The SQL names the tables {b} and {q}, and gives a query's id and a distance."""
        tables = [
            Table(table, {"id": partial(np.arange, rows), "v": partial(self.column, side)})
            for side, (table, rows) in enumerate(
                [(self.name, self.rows), (f"q_{self.name}", QUERIES)]
            )
        ]
        source, setup = self.name, []
        if self.form == "parquet":
            source = f"'{self.name}.parquet'"
            setup = [f"COPY {self.name} TO {source}"]
        elif self.form == "batches":
            source = "small_batches"
            setup = [
                "SET datafusion.execution.batch_size = 100",
                f"CREATE OR REPLACE TABLE {source} AS SELECT * FROM {self.name}",
                "SET datafusion.execution.batch_size = 8192",
            ]
        size = self.rows * self.dim
        count = self.rows if is_graph else len(queries)
        moved = size * (np.dtype(self.dtype()).itemsize) + 32 * count * k
        floor = max(moved / BYTES_A_MS, 2 * size * count / FLOPS_A_MS if self.dim > 4 else 0)
        check = partial(self.check, queries, count, k, is_graph)
        sql = sql.replace("{b}", source).replace("{q}", f"q_{self.name}")
        return Job(
            f"sweep-{name}-{self.name}", tables, sql, check, f"floor {floor:.2f}", setup=setup
        )

    def dtype(self) -> str:
        return self.form if self.form[-1].isdigit() else "float32"

    def check(
        self, ids: Array, count: int, k: int, is_graph: bool, answer: pa.Table, _: Bench
    ) -> str:
        base, queries = vectors(self)
        queries = (base if is_graph else queries)[ids[:CHECKED_QUERIES]]
        base = base[self.is_present(self.rows)].astype(np.float32, copy=False)
        k = min(k, len(base) - is_graph)
        expected_rows = (len(base) if is_graph else count) * k
        require(len(answer) == expected_rows, f"{len(answer)} rows, not {expected_rows}")
        norms = np.einsum("ij,ij->i", base, base)
        for own, query in zip(ids, queries, strict=False):
            # Single precision is enough to leave out the rows that are nowhere near.
            rough = norms - 2 * (base @ query.astype(np.float32))
            near = base[np.argpartition(rough, min(2 * k + 100, len(base) - 1))[: 2 * k + 100]]
            exact = np.sort(np.linalg.norm(near.astype(np.float64) - query, axis=1))[is_graph:][:k]
            found = np.sort(answer[1].to_numpy()[answer[0].to_numpy() == own])
            require(np.allclose(found, exact, rtol=1e-12, atol=0), f"query {own} is wrong")
        return "exact"

    def join(self, k: int = 10) -> Job:
        sql = f"SELECT query_id, distance, match_id FROM knn_join({{q}}, v, {{b}}, v, k => {k})"
        return self.job(f"join{k}", sql, np.arange(QUERIES), k)

    def top(self) -> Job:
        distance = "l2_distance(v, (SELECT v FROM {q} WHERE id = 0))"
        sql = f"SELECT 0 AS own, {distance} AS d, id FROM {{b}} ORDER BY d LIMIT 10"
        return self.job("top10", sql, np.arange(1), 10)

    def graph(self) -> Job:
        sql = "SELECT src, distance, dst FROM knn_graph({b}, v, id, k => 10)"
        return self.job("graph", sql, np.arange(3), 10, is_graph=True)


@lru_cache(maxsize=1)
def vectors(data: Data) -> tuple[Array, Array]:
    x = workloads.manifold(data.rows + QUERIES, data.dim, min(data.dim, 12), data.seed, unit=False)
    x = (x * 80 if data.form == "int8" else x).astype(data.dtype(), copy=False)
    return x[QUERIES:], x[:QUERIES]


def jobs(options: Options) -> Iterator[Job]:
    def data(dim: int, form: str = "float32") -> Data:
        return Data(dim, min(options.rows or MOST_ROWS, VALUES // dim), options.seed, form)

    forms = ("float16", "float64", "int8", "list", "nulls", "batches", "parquet")
    inputs = [data(dim) for dim in (3, 100, 384, 1536, 4096)] + [data(384, f) for f in forms]
    for each in [Data(100, 1_000, options.seed), *inputs]:
        yield from (each.top(), each.join(), each.graph())
        if each == data(100):
            yield from (each.join(k) for k in (1, 100, 10_000))
