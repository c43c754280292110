"""Building an index, and searching it: in batches, one query at a time, and from many sessions."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

import workloads
from engines import Python, quoted
from harness import DEVICES, MB, Bench, Job, Options, Report, require
from neighbors import ROWS, SELECT, Data, vectors

# Recall is measured on this many of the queries.
SAMPLE = 1000
SESSIONS = 64
SESSION_QUERIES = 100
CURVE = (0.8, 0.9, 0.98, 0.995)
TARGETS = {
    "N1": (12, 29),
    "N2": (60, 100),
    "N7": (400, 950),
    "N8": (1.55, 6),
    "N10": (2.3, 9),
    "N11": (35, 70),
    "N11a": (80, 200),
    "N12": (2.1, 5),
    "N14": (0.15, 0.2),
}


@dataclass(frozen=True)
class Index:
    data: Data

    def create(self, name: str, location: object, clause: str = "OR REPLACE EXTERNAL TABLE") -> str:
        return f"""CREATE {clause} {name} STORED AS VECTOR_INDEX LOCATION {quoted(location)}
            OPTIONS ('from' 'SELECT id, v FROM knn_{self.data.name}')"""

    def setup(self) -> str:
        name = f"ix_{self.data.name}"
        return self.create(name, f"memory://{name}", "EXTERNAL TABLE IF NOT EXISTS")

    def target(self, name: str) -> str:
        return f"gpu {TARGETS[name][self.data.name == 'd768']}" if name in TARGETS else ""

    def job(self, name: str, k: int, recall: float, more: str = "", where: str = "true") -> Job:
        base = f"ix_{self.data.name}"
        base = base if where == "true" else f"(SELECT * FROM {base} WHERE {where})"
        options = f"k => {k}, recall => {recall}{more}"
        sql = f"{SELECT} knn_join(knn_{self.data.name}_queries, v, {base}, v, {options})"
        check = partial(self.data.check, k, 1)
        if recall < 1:
            check = partial(self.check, k, 0 if more else recall, where)
        name, target = f"{name}-{self.data.name}", self.target(name)
        return Job(name, self.data.tables(), sql, check, target, setup=[self.setup()])

    def check(self, k: int, wanted: float, where: str, answer: pa.Table, bench: Bench) -> str:
        """The true neighbours come from the exact join of the plain table, which N3 checks."""
        table, queries = f"knn_{self.data.name}", answer["query_id"].to_numpy()
        truth = bench.answer(
            "auto",
            f"""SELECT query_id, match_id FROM knn_join(
                (SELECT * FROM {table}_queries WHERE id < {SAMPLE}), v,
                (SELECT * FROM {table} WHERE {where}), v, k => {k})""",
        )
        counts = np.bincount(queries, minlength=workloads.QUERIES)
        require(np.all(counts == len(truth) // SAMPLE), "a query has the wrong number of matches")
        true, found = (
            rows["query_id"].to_numpy() * self.data.rows + rows["match_id"].to_numpy()
            for rows in (truth, answer.filter(queries < SAMPLE))
        )
        recall = np.isin(true, found).mean()
        require(recall >= wanted - 0.015, f"the recall is {recall:.3f}")
        return f"recall {recall:.3f}"

    def search(self, query: int, table: str) -> str:
        vector = vectors(self.data)[1][query].tolist()
        return f"SELECT id, rank, distance FROM ann_search({table}, v, {vector})"

    def time_one_query(self, bench: Bench) -> None:
        """Stock DataFusion answers the same question of a table that has one row."""
        table = f"ix_{self.data.name}"
        one = f"CREATE OR REPLACE TABLE one AS SELECT id, v FROM knn_{self.data.name} LIMIT 1"
        stock = "SELECT id FROM one ORDER BY array_distance(v, {}) LIMIT 10"
        for statement in (self.setup(), one):
            bench.times("auto", statement)
            if bench.python:
                bench.times("python", statement)
        vector = vectors(self.data)[1][0].tolist()
        forms = {
            "a literal": str(vector),
            "to_vector": f"to_vector('{vector}')",
            "a subquery": "(SELECT v FROM one)",
        }
        print(f"N14-{self.data.name}, in ms (gpu 0.2 over stock):")
        for name, query in forms.items():
            cells = []
            for engine in (engine for engine in bench.engines if engine in (*DEVICES, "stock")):
                ours = f"SELECT id, rank, distance FROM ann_search({table}, v, {query})"
                sql = stock.format(query) if engine == "stock" else ours
                seconds = statistics.median(bench.times(engine, sql, SESSION_QUERIES))
                cells.append(f"{engine} {seconds * 1e3:.3f}")
            print(f"  the query as {name}: {', '.join(cells)}")
        if bench.python:
            self.time_handle(bench, bench.python)

    def time_handle(self, bench: Bench, python: Python) -> None:
        """From a NumPy array to a PyArrow batch: each query alone, and then all of them at once."""
        handle = python.context.search_handle(f"ix_{self.data.name}")
        queries = vectors(self.data)[1]
        found, seconds = [], []
        for query in [*queries, *[queries] * (bench.options.runs + 1)]:
            start = time.perf_counter()
            batch = handle.search(query)
            seconds.append(time.perf_counter() - start)
            found.append(batch["id"].to_numpy())
        alone, together = seconds[: len(queries)], seconds[len(queries) + 1 :]
        ids = np.repeat(np.arange(len(queries)), 10)
        answer = pa.table({"query_id": ids, "match_id": np.concatenate(found[: len(queries)])})
        print(
            f"  Python's handle ({self.target('N14')}): {statistics.median(alone) * 1e3:.3f},"
            f" {self.check(10, 0.95, 'true', answer, bench)};"
            f" all queries at once {statistics.median(together) * 1e3:.2f}"
        )

    def time_build(self, bench: Bench) -> None:
        for device in (engine for engine in bench.engines if engine in DEVICES):
            build = self.create("built", "memory://built")
            runs = 1 if device == "cpu" else 3
            seconds = statistics.median(bench.times(device, build, runs))
            bench.times(device, "DROP TABLE built")
            host, gpu = bench.peaks(device, build)
            bench.answer(device, self.search(0, "built"))
            sizes = "SELECT gpu_bytes FROM vector_indexes() WHERE name = 'built'"
            resident = bench.answer(device, sizes)[0][0].as_py()
            bench.peaks(device, "DROP TABLE built")
            print(
                f"N7-{self.data.name} on {device}: {seconds * 1e3:.0f} ms ({self.target('N7')});"
                f" peaks of {host / MB:.0f} MB on the host and {gpu / MB:.0f} on the GPU,"
                f" where {resident / MB:.0f} stay"
            )

    def time_sessions(self, bench: Bench) -> None:
        """Each session opens the same stored index, and searches for one query after another."""
        location = bench.folder / f"index-{self.data.name}"
        [seconds] = bench.times("auto", self.create("stored", location))
        bench.times("auto", "DROP TABLE stored")
        print(f"sessions-{self.data.name}: built and stored in {seconds * 1e3:.0f} ms")
        opening = f"CREATE EXTERNAL TABLE ix STORED AS VECTOR_INDEX LOCATION {quoted(location)}"
        searches = [self.search(query, "ix") for query in range(SESSION_QUERIES)]
        for device in (engine for engine in bench.engines if engine in DEVICES):
            start, script = bench.folder / "start.sql", bench.folder / "searches.sql"
            start.write_text(f"SET cuda.device = '{device}'; {opening}; {searches[0]}")
            script.write_text(";".join(searches))
            flags = [f"--sessions={SESSIONS}", "--format=timing", f"--rc={start}", f"-f={script}"]
            output = subprocess.check_output([bench.options.shell, *flags], text=True)
            rows, times = np.loadtxt(output.splitlines(), unpack=True)
            require(np.array_equal(rows, [10] * SESSIONS * len(searches)), "matches are missing")
            median, slow = np.quantile(times * 1e3, [0.5, 0.99])
            print(
                f"  {SESSIONS} on {device}: {SESSIONS / times.mean():.0f} queries a second;"
                f" median {median:.2f} ms, p99 {slow:.2f} ms"
            )


def jobs(options: Options) -> Iterator[Job | Report]:
    for name in ("d128", "d768"):
        index = Index(Data(name, options.rows or ROWS, options.seed))
        yield Report(f"N7-{name}", index.data.tables(), index.time_build)
        yield index.job("N1", 10, 1)
        yield index.job("N2", 1000, 1)
        yield index.job("N8", 10, 0.95)
        yield index.job("N10", 10, 0.99)
        yield index.job("N11", 1000, 0.95)
        yield index.job("N12", 10, 0.95, where="id % 100 = 0")
        for recall in CURVE:
            yield index.job(f"recall-{recall}", 10, recall)
        yield Report(f"N14-{name}", index.data.tables(), index.time_one_query)
        # This gives the index a graph, so it comes after the searches that have none.
        yield index.job("N11a", 1000, 0.95, ", algorithm => 'cagra'")
        yield Report(f"sessions-{name}", index.data.tables(), index.time_sessions)
