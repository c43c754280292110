"""Loads a job's tables, checks its answer on each device, and times it beside the peers."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from engines import DuckDB, Python, QueryError, Shell, write_partitions
from workloads import Array

DEVICES = ("gpu", "cpu", "auto")
ENGINES = (*DEVICES, "python", "stock", "duckdb")
# A query that takes this long is run once, and one this quick is run five times as often.
SLOW_SECONDS = 1.0
QUICK_SECONDS = 0.005
# After a check, the threads of NumPy's BLAS spin on every core for about this long.
SETTLING_SECONDS = 0.15
MB = 1 << 20

T = TypeVar("T")


class WrongAnswerError(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise WrongAnswerError(complaint)


@dataclass(frozen=True)
class Options:
    shell: Path
    engines: Sequence[str]
    seed: int
    rows: int | None
    """Replaces each workload's own number of rows."""
    runs: int
    slow_peers: bool


@dataclass(frozen=True)
class Table:
    """Columns that are made only if a chosen job names them. Tables of one name are one table."""

    name: str
    columns: Mapping[str, Callable[[], Array | pa.Array | pa.ChunkedArray]]


@dataclass(frozen=True)
class Job:
    """One query, and one line of the results."""

    name: str
    tables: Sequence[Table]
    sql: str
    check: Callable[[pa.Table, "Bench"], str]
    """Judges an answer by require(), and returns a few words on its accuracy."""
    target: str = ""
    stock: str | None = None
    duckdb: str | None = None
    setup: Sequence[str] = ()
    """Statements to run first, untimed. They run once in each of the two shells, and in Python."""
    memory_limit: str = "auto"


@dataclass(frozen=True)
class Report:
    """A measurement of another shape, which prints for itself."""

    name: str
    tables: Sequence[Table]
    run: Callable[["Bench"], None]


@dataclass
class Result:
    cells: dict[str, str] = field(default_factory=dict)
    host: list[str] = field(default_factory=list)
    device: int = 0
    notes: list[str] = field(default_factory=list)


class Bench:
    """Two shells with the same tables. One is timed, as users run it. The other gives the answers
    that are checked; its allocator returns freed memory at once, so that peaks can be measured."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.failed = False
        self._timed = Shell(options.shell, folder, {})
        self._checked = Shell(options.shell, folder, {"MIMALLOC_PURGE_DELAY": "0"})
        self._shells = (self._timed, self._checked)
        self.status = self._in_both(Shell.status)
        has_gpu = self.status["available"] == "true"
        self.engines = [engine for engine in options.engines if has_gpu or engine != "gpu"]
        self.duckdb = DuckDB() if "duckdb" in self.engines else None
        self.python = Python() if "python" in self.engines else None
        self._python_device = "gpu" if has_gpu else "cpu"

    def close(self) -> None:
        self._in_both(Shell.close)

    def load(self, table: Table, for_duckdb: bool) -> None:
        data = pa.table({name: make() for name, make in table.columns.items()})
        self._load(table.name, data, self._shells)
        if self.python:
            self.python.load(table.name, data)
        if self.duckdb and for_duckdb:
            self.duckdb.load(table.name, data)

    def drop(self, name: str) -> None:
        for engine in (*self._shells, self.python, self.duckdb):
            if engine:
                engine.drop(name)

    def answer(self, engine: str, sql: str, **tables: pa.Table) -> pa.Table:
        """Runs a query, untimed. With "stock", it is an oracle that checks can use."""
        if self.duckdb and engine == "duckdb":
            return self.duckdb.fetch(sql)
        for name, table in tables.items():
            self._load(name, table, [self._checked])
        self._checked.set(settings(engine, "auto"))
        return self._checked.fetch(sql)

    def times(self, engine: str, sql: str, runs: int = 1) -> list[float]:
        """The seconds of each run, in the timed shell or in Python."""
        runner = self._runner(engine, "auto")
        return [runner.run(sql) for _ in range(runs)]

    def peaks(self, device: str, sql: str) -> tuple[int, int]:
        """The most bytes that a statement adds on the host and the GPU, in the checked shell."""
        shell = self._checked
        shell.set(settings(device, "auto"))
        used, resident = int(shell.status()["session_memory_used"]), shell.restart_host_peak()
        shell.run(sql)
        return shell.host_peak() - resident, int(shell.status()["session_memory_peak"]) - used

    def run(self, job: Job | Report) -> None:
        try:
            if isinstance(job, Report):
                job.run(self)
            else:
                print(self._line(job, self._measure(job)), flush=True)
        except (QueryError, WrongAnswerError) as error:
            self.failed = True
            print(f"{job.name:<32}FAILED: {error}", flush=True)

    def heading(self) -> str:
        names = {engine: engine for engine in self.engines}
        return self._format("milliseconds", names, "host MB", "GPU MB", "target; accuracy")

    def _measure(self, job: Job) -> Result:
        result = Result()
        ours: list[Shell | Python | None] = [*self._shells, self.python]
        for shell in filter(None, ours):
            shell.set(settings("auto", "auto"))
            for statement in job.setup:
                shell.run(statement)
        for engine in self.engines:
            try:
                if engine in DEVICES:
                    self._check(job, engine, result)
                elif engine == "python":
                    job.check(self._runner(engine, job.memory_limit).fetch(job.sql), self)
                result.cells[engine] = self._time(job, engine)
            except (QueryError, WrongAnswerError) as error:
                self.failed = True
                result.cells[engine] = "FAILED" if isinstance(error, QueryError) else "WRONG"
                result.notes.append(f"{engine}: {error}")
        return result

    def _check(self, job: Job, device: str, result: Result) -> None:
        shell = self._checked
        shell.set(settings(device, job.memory_limit))
        before = shell.status()
        resident = shell.restart_host_peak()
        answer = shell.fetch(job.sql)
        result.host.append(f"{max(shell.host_peak() - resident, 0) / MB:.0f}")
        after = shell.status()
        result.device = max(result.device, int(after["session_memory_peak"]))
        if device == "gpu" and after["launches"] == before["launches"]:
            result.notes.append("gpu: NO KERNEL RAN")
        if after["fallbacks"] != before["fallbacks"]:
            result.notes.append(f"{device}: FELL BACK")
        accuracy = job.check(answer, self)
        time.sleep(SETTLING_SECONDS)
        if accuracy not in result.notes:
            result.notes.append(accuracy)

    def _time(self, job: Job, engine: str) -> str:
        sql = {"stock": job.stock, "duckdb": job.duckdb}.get(engine, job.sql)
        if sql is None:
            return "-"
        run = self._runner(engine, job.memory_limit).run
        seconds = run(sql)
        if seconds < SLOW_SECONDS or (engine == "gpu" and seconds < 3 * SLOW_SECONDS):
            runs = self.options.runs * (5 if seconds < QUICK_SECONDS else 1)
            seconds = statistics.median(run(sql) for _ in range(runs))
        return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f}"

    def _runner(self, engine: str, memory_limit: str) -> Shell | Python | DuckDB:
        """What times the engine's statements, with its settings made."""
        if self.duckdb and engine == "duckdb":
            return self.duckdb
        if self.python and engine == "python":
            self.python.set(settings(self._python_device, memory_limit))
            return self.python
        self._timed.set(settings(engine, memory_limit))
        return self._timed

    def _line(self, job: Job, result: Result) -> str:
        notes = "; ".join(filter(None, [job.target, *result.notes]))
        host, device = "/".join(result.host), f"{result.device / MB:.0f}"
        return self._format(job.name, result.cells, host, device, notes)

    def _format(self, name: str, cells: Mapping[str, str], host: str, gpu: str, notes: str) -> str:
        times = "".join(f"{cells[engine]:>9}" for engine in self.engines)
        return f"{name:<32}{times}{host:>16}{gpu:>8}  {notes}"

    def _load(self, name: str, table: pa.Table, shells: Sequence[Shell]) -> None:
        # A new path each time, as DataFusion caches what it finds in a folder.
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        write_partitions(table, folder)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda shell: shell.load(name, folder), shells))
        shutil.rmtree(folder)

    def _in_both(self, action: Callable[[Shell], T]) -> T:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(action, self._shells))[-1]


def settings(engine: str, memory_limit: str) -> dict[str, str]:
    return {
        "cuda.device": engine if engine in DEVICES else "cpu",
        "cuda.rewrite": "true" if engine in DEVICES else "false",
        "cuda.memory_limit": memory_limit,
    }
