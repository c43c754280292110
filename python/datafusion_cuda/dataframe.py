"""A query, the steps that refine it, and the forms of its result."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from . import _convert, _native

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

PathLike: TypeAlias = str | os.PathLike[str]
Option: TypeAlias = str | bool | int | float | Sequence[str] | None

_JOINS = {"semi": "leftsemi", "anti": "leftanti"}
_DEFAULT_LEVELS = {"zstd": 4, "gzip": 6, "brotli": 1}


def _listed(texts: str | Sequence[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def _given(options: dict[str, Option]) -> dict[str, Option]:
    return {name: value for name, value in options.items() if value is not None}


class DataFrame:
    """A query that runs each time its rows are asked for.

    An expression is text: the exact name of a column, or else SQL such as `"l2_distance(a, b)"`.
    """

    def __init__(self, frame: _native.Frame) -> None:
        self._frame = frame

    def __repr__(self) -> str:
        """The first rows, for which the query is run."""
        return "DataFrame()\n" + self._frame.to_text(10)

    def schema(self) -> pa.Schema:
        return _convert.read(self._frame.header()).schema

    def select(self, *exprs: str) -> "DataFrame":
        return DataFrame(self._frame.select(exprs))

    select_exprs = select

    def __getitem__(self, key: str | Sequence[str]) -> "DataFrame":
        return self.select(*_listed(key))

    def drop(self, *columns: str) -> "DataFrame":
        return DataFrame(self._frame.drop(columns))

    def filter(self, *predicates: str) -> "DataFrame":
        frame = self._frame
        for predicate in predicates:
            frame = frame.filter(predicate)
        return DataFrame(frame)

    def with_column(self, name: str, expr: str) -> "DataFrame":
        return DataFrame(self._frame.with_column(name, expr))

    def with_column_renamed(self, old_name: str, new_name: str) -> "DataFrame":
        return DataFrame(self._frame.with_column_renamed(old_name, new_name))

    def aggregate(
        self, group_by: str | Sequence[str] | None, aggs: str | Sequence[str]
    ) -> "DataFrame":
        return DataFrame(self._frame.aggregate(_listed(group_by), _listed(aggs)))

    def sort(self, *keys: str) -> "DataFrame":
        """Each key is an item of `ORDER BY`, such as `"price DESC NULLS LAST"`."""
        return DataFrame(self._frame.sort(keys))

    def limit(self, count: int, offset: int = 0) -> "DataFrame":
        return DataFrame(self._frame.limit(count, offset))

    def head(self, n: int = 5) -> "DataFrame":
        return self.limit(n)

    def distinct(self) -> "DataFrame":
        return DataFrame(self._frame.distinct())

    def alias(self, alias: str) -> "DataFrame":
        return DataFrame(self._frame.alias(alias))

    def union(self, other: "DataFrame", distinct: bool = False) -> "DataFrame":
        both = DataFrame(self._frame.union(other._frame))
        return both.distinct() if distinct else both

    def join(
        self,
        right: "DataFrame",
        on: str | Sequence[str] | None = None,
        how: Literal["inner", "left", "right", "full", "semi", "anti"] = "inner",
        *,
        left_on: str | Sequence[str] | None = None,
        right_on: str | Sequence[str] | None = None,
    ) -> "DataFrame":
        """Joins on equal columns. Two keys of one name become one column."""
        ours, theirs = _listed(on or left_on), _listed(on or right_on)
        if not ours or len(ours) != len(theirs) or (on and (left_on or right_on)):
            raise ValueError("join needs either on, or left_on and right_on of one length")
        keys = list(zip(ours, theirs, strict=True))
        return DataFrame(self._frame.join(right._frame, _JOINS.get(how, how), keys))

    def knn_join(
        self, query_vec: str, base: "DataFrame", base_vec: str, **options: Option
    ) -> "DataFrame":
        """Pairs each row with its nearest rows of `base`. The options are those of SQL."""
        return DataFrame(self._frame.knn_join(query_vec, base._frame, base_vec, _given(options)))

    def ann_search(self, vec: str, query: ArrayLike, **options: Option) -> "DataFrame":
        """The rows that are nearest to one vector, with `rank` and `distance`."""
        row = _convert.to_row({"query": query})
        return DataFrame(self._frame.ann_search(vec, row, _given(options)))

    def knn_graph(self, vec: str, id: str, **options: Option) -> "DataFrame":
        """Joins each row to its nearest other rows, as `src`, `dst`, `rank` and `distance`."""
        return DataFrame(self._frame.knn_graph(vec, id, _given(options)))

    def near_duplicates(self, vec: str, id: str, radius: float, **options: Option) -> "DataFrame":
        """Groups rows that lie within `radius`, as `id`, `cluster_id` and `cluster_size`."""
        return DataFrame(self._frame.near_duplicates(vec, id, radius, _given(options)))

    def pairwise_distances(
        self, query_vec: str, base: "DataFrame", base_vec: str, base_id: str, **options: Option
    ) -> "DataFrame":
        """Adds `distances`: a row's distance to each row of `base`, in the order of `base_id`."""
        named = _given(options)
        return DataFrame(
            self._frame.pairwise_distances(query_vec, base._frame, base_vec, base_id, named)
        )

    def cache(self) -> "DataFrame":
        """Runs the query, and keeps its rows in memory."""
        return DataFrame(self._frame.cache())

    def count(self) -> int:
        return self._frame.count()

    def show(self, num: int = 20) -> None:
        print(self._frame.to_text(num))

    def explain(self, verbose: bool = False, analyze: bool = False) -> None:
        """Prints the plan. `analyze` runs it, and adds the device used and the bytes moved."""
        DataFrame(self._frame.explain(verbose, analyze)).show()

    def to_arrow_table(self) -> pa.Table:
        return _convert.read(self._frame.collect())

    def collect(self) -> list[pa.RecordBatch]:
        return list(self.to_arrow_table().to_batches())

    def collect_column(self, column_name: str) -> pa.ChunkedArray:
        return self.select(column_name).to_arrow_table().column(0)

    def to_pandas(self) -> "pd.DataFrame":
        return self.to_arrow_table().to_pandas()

    def to_polars(self) -> "pl.DataFrame":
        import polars as pl

        return pl.DataFrame(self._frame.collect())

    def to_pydict(self) -> dict[str, list[Any]]:
        return dict(self.to_arrow_table().to_pydict())

    def to_pylist(self) -> list[dict[str, Any]]:
        return list(self.to_arrow_table().to_pylist())

    def to_numpy(self) -> dict[str, NDArray[Any]]:
        """An array for each column. Vectors of one length give a matrix."""
        table = self.to_arrow_table()
        return dict(zip(table.column_names, map(_convert.to_numpy, table.columns), strict=True))

    def execute_stream(self) -> pa.RecordBatchReader:
        """Starts the query, and gives batches as they come. Dropping the reader cancels it."""
        header, running = self._frame.stream()
        batches = (pa.RecordBatchReader.from_stream(rows) for rows in iter(running.next, None))
        schema = _convert.read(header).schema
        return pa.RecordBatchReader.from_batches(schema, (b.read_next_batch() for b in batches))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        yield from self.execute_stream()

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        return self.execute_stream().__arrow_c_stream__(requested_schema)

    def write_parquet(
        self, path: PathLike, compression: str = "zstd", compression_level: int | None = None
    ) -> None:
        level = _DEFAULT_LEVELS.get(compression) if compression_level is None else compression_level
        codec = compression if level is None else f"{compression}({level})"
        self._frame.write_parquet(os.fspath(path), codec)

    def write_csv(self, path: PathLike, with_header: bool = False) -> None:
        self._frame.write_csv(os.fspath(path), with_header)

    def write_json(self, path: PathLike) -> None:
        self._frame.write_json(os.fspath(path))

    def write_table(self, table_name: str) -> None:
        """Appends the rows to a table or an index."""
        self._frame.write_table(table_name)
