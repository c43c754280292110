"""The SQL engines that are timed: the datafusion-cuda shell, its Python package, and DuckDB."""

import os
import re
import subprocess
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

BATCH_ROWS = 8192
PARTITIONS = len(os.sched_getaffinity(0))


class QueryError(Exception):
    """A statement failed. The shell has said why on standard error."""


def quoted(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def write_partitions(table: pa.Table, folder: Path) -> None:
    """Deals the table's batches out to one Arrow file for each partition."""
    batches = table.to_batches(BATCH_ROWS)

    def write(partition: int) -> None:
        with pa.ipc.new_file(str(folder / f"{partition:03}.arrow"), table.schema) as writer:
            for batch in batches[partition::PARTITIONS]:
                writer.write_batch(batch)

    with ThreadPoolExecutor(PARTITIONS) as pool:
        list(pool.map(write, range(min(PARTITIONS, max(len(batches), 1)))))


class Shell:
    """A datafusion-cuda process that takes one statement at a time."""

    def __init__(self, binary: Path, folder: Path, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._process = subprocess.Popen(
            [binary, "--format", "timing", "--keep-going"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env={**os.environ, **environment},
        )

    def close(self) -> None:
        self._process.communicate()

    def run(self, sql: str) -> float:
        """Returns the seconds from parsing the statement to holding all of its rows."""
        assert self._process.stdin and self._process.stdout
        print(sql + ";", file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SystemExit(f"the shell ended with status {self._process.wait()} on: {sql[:200]}")
        if reply == "failed\n":
            raise QueryError(sql[:200])
        return float(reply.split("\t")[1])

    def set(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            self.run(f"SET {name} = {quoted(value)}")

    def fetch(self, sql: str) -> pa.Table:
        path = self._folder / f"result-{self._process.pid}.arrow"
        self.run(f"COPY ({sql}) TO {quoted(path)}")
        if not path.exists():
            return pa.table({})
        with pa.OSFile(str(path)) as file:
            table = pa.ipc.open_file(file).read_all()
        path.unlink()
        return table

    def load(self, name: str, folder: Path) -> None:
        """Makes an in-memory table with a partition for each file that write_partitions wrote."""
        rebalancing = (
            "datafusion.optimizer.repartition_file_scans",
            "datafusion.execution.enable_file_stream_work_stealing",
        )
        self.set(dict.fromkeys(rebalancing, "false"))
        self.run(f"CREATE EXTERNAL TABLE loading STORED AS ARROW LOCATION {quoted(f'{folder}/')}")
        self.run(f"CREATE OR REPLACE TABLE {name} AS SELECT * FROM loading")
        self.run("DROP TABLE loading")
        self.set(dict.fromkeys(rebalancing, "true"))

    def drop(self, name: str) -> None:
        self.run(f"DROP TABLE {name}")

    def status(self) -> dict[str, str]:
        rows = self.fetch("SELECT * FROM cuda_status()").to_pylist()
        return {row["name"]: row["value"] for row in rows}

    def restart_host_peak(self) -> int:
        """Returns the resident bytes, from which the peak now starts."""
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")
        return self.host_peak()

    def host_peak(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


class Python:
    """The Python package, in this process. Its tables share the generated arrays."""

    def __init__(self) -> None:
        import datafusion_cuda

        self.context = datafusion_cuda.SessionContext()
        self._error = datafusion_cuda.Error

    def run(self, sql: str) -> float:
        start = time.perf_counter()
        rows = self.fetch(sql)
        seconds = time.perf_counter() - start
        del rows
        return seconds

    def set(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            self.run(f"SET {name} = {quoted(value)}")

    def fetch(self, sql: str) -> pa.Table:
        try:
            return self.context.sql(sql).to_arrow_table()
        except self._error as error:
            raise QueryError(str(error)) from error

    def load(self, name: str, table: pa.Table) -> None:
        self.context.register_table(name, table)

    def drop(self, name: str) -> None:
        self.context.deregister_table(name)


class DuckDB:
    def __init__(self) -> None:
        import duckdb

        self.version: str = duckdb.__version__
        self._connection = duckdb.connect()

    def run(self, sql: str) -> float:
        start = time.perf_counter()
        self.fetch(sql)
        return time.perf_counter() - start

    def fetch(self, sql: str) -> pa.Table:
        return self._connection.sql(sql).to_arrow_table()

    def load(self, name: str, table: pa.Table) -> None:
        # DuckDB reads Arrow in parallel only when it comes in batches.
        self._connection.register("loading", pa.Table.from_batches(table.to_batches(1 << 17)))
        self._connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM loading")
        self._connection.unregister("loading")

    def drop(self, name: str) -> None:
        self._connection.execute(f"DROP TABLE IF EXISTS {name}")
