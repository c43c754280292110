"""Exact neighbour joins on plain tables, upload included."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pyarrow as pa

import workloads
from harness import Bench, Job, Options, Table, require
from workloads import Array

ROWS = 1_000_000
CHECKED_QUERIES = 5
PARTITIONS = 100_000
SELECT = "SELECT query_id, match_id, rank, distance FROM "


@dataclass(frozen=True)
class Data:
    name: str
    rows: int
    seed: int

    def tables(self) -> list[Table]:
        def columns(side: int) -> dict[str, Callable[[], Array | pa.Array]]:
            return {
                "id": lambda: np.arange(len(vectors(self)[side])),
                "part": lambda: np.arange(len(vectors(self)[side])) % PARTITIONS,
                "v": lambda: workloads.vector_column(vectors(self)[side]),
            }

        return [
            Table(f"knn_{self.name}", columns(0)),
            Table(f"knn_{self.name}_queries", columns(1)),
        ]

    def job(self, name: str, sql: str, k: int = 10, target: str = "", parts: int = 1) -> Job:
        """The SQL names the tables {b} and {q}."""
        sql = sql.format(b=f"knn_{self.name}", q=f"knn_{self.name}_queries")
        return Job(f"{name}-{self.name}", self.tables(), sql, partial(self.check, k, parts), target)

    def check(self, k: int, parts: int, answer: pa.Table, _: Bench) -> str:
        """The answer's columns are the query's id, the match's, and last the distance."""
        base, queries = vectors(self)
        query_ids, match_ids, distances = (
            answer[i].to_numpy() for i in (0, 1, answer.num_columns - 1)
        )
        sizes = np.bincount(np.arange(len(base)) % parts, minlength=parts)[
            np.arange(len(queries)) % parts
        ]
        counts = np.bincount(query_ids, minlength=len(queries))
        require(
            np.array_equal(counts, np.minimum(k, sizes)), "a query has the wrong number of matches"
        )
        for query in np.random.default_rng(self.seed).permutation(len(queries))[:CHECKED_QUERIES]:
            ids = np.arange(query % parts, len(base), parts)
            # Single precision is enough to leave out the rows that are nowhere near.
            rows = base[query % parts :: parts]
            rough = squared_norms(self)[ids] - 2 * (rows @ queries[query])
            ids = ids[np.argsort(rough)[: 2 * k + 100]]
            exact = np.linalg.norm(base[ids].astype(np.float64) - queries[query], axis=1)
            nearest = np.argsort(exact, kind="stable")[:k]
            own = query_ids == query
            require(
                set(match_ids[own]) == set(ids[nearest]), f"query {query} has the wrong matches"
            )
            require(
                np.allclose(np.sort(distances[own]), exact[nearest], rtol=1e-12, atol=0),
                "wrong distances",
            )
        return "exact"


@cache
def vectors(data: Data) -> tuple[Array, Array]:
    return workloads.vectors(data.name, data.rows, data.seed)


@cache
def squared_norms(data: Data) -> Array:
    base = vectors(data)[0]
    return np.asarray(np.einsum("ij,ij->i", base, base))


def jobs(options: Options) -> Iterator[Job]:
    for name, target in (("d128", "gpu 28"), ("d768", "gpu 100")):
        data = Data(name, options.rows or ROWS, options.seed)
        yield data.job("N3", SELECT + "knn_join({q}, v, {b}, v, k => 10)", target=target)
        yield data.job("knn-id", SELECT + "knn_join({q}, v, {b}, v, k => 10, id => id)")
        yield data.job("knn-k1000", SELECT + "knn_join({q}, v, {b}, v, k => 1000)", k=1000)
        partitioned = "knn_join({q}, v, {b}, v, k => 3, partition_by => [part])"
        yield data.job("knn-partitions", SELECT + partitioned, k=3, parts=PARTITIONS)
        yield data.job(
            "knn-lateral",
            """SELECT q.id, n.id AS match, n.d FROM {q} q,
               LATERAL (SELECT id, l2_distance(q.v, b.v) AS d FROM {b} b ORDER BY d LIMIT 10) n""",
        )
        yield data.job(
            "knn-qualify",
            """SELECT q.id, b.id AS match, l2_distance(q.v, b.v) AS d FROM {q} q, {b} b
               QUALIFY row_number() OVER (PARTITION BY q.id ORDER BY d) <= 10""",
        )
