"""A session: its settings, its tables and its SQL."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import pyarrow as pa

from . import _convert, _native
from .dataframe import DataFrame, PathLike
from .search import SearchHandle

Paths: TypeAlias = PathLike | Sequence[PathLike]
PartitionColumns: TypeAlias = Sequence[tuple[str, str | pa.DataType]]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd"}


def _is_pattern(path: str) -> bool:
    return bool(re.search(r"[*?[]", path)) and not os.path.exists(path)


def _names_its_ending(path: str) -> bool:
    """Whether it is a file, or a pattern such as `*.jsonl`, and so needs no filter by extension."""
    return os.path.isfile(path) or (_is_pattern(path) and bool(re.search(r"\.\w+$", path)))


def _url(path: str) -> str:
    """A URL is never taken for a pattern, as the name `data[1].csv` would be."""
    return Path(os.path.abspath(path)).as_uri() + ("/" if os.path.isdir(path) else "")


class SessionConfig(dict[str, object]):
    """Settings by their names in `SET`. Any other mapping does as well."""

    def set(self, key: str, value: object) -> Self:
        self[key] = value
        return self

    def with_batch_size(self, batch_size: int) -> Self:
        return self.set("datafusion.execution.batch_size", batch_size)

    def with_target_partitions(self, target_partitions: int) -> Self:
        return self.set("datafusion.execution.target_partitions", target_partitions)


@dataclass(frozen=True)
class SQLOptions:
    """The kinds of statement that `SessionContext.sql` may run, beside queries."""

    allow_ddl: bool = True
    allow_dml: bool = True
    allow_statements: bool = True

    def with_allow_ddl(self, allow: bool = True) -> Self:
        return replace(self, allow_ddl=allow)

    def with_allow_dml(self, allow: bool = True) -> Self:
        return replace(self, allow_dml=allow)

    def with_allow_statements(self, allow: bool = True) -> Self:
        return replace(self, allow_statements=allow)


class SessionContext:
    """A DataFusion session with the whole extension. Threads may share it.

    `config` holds settings such as `{"cuda.device": "gpu"}`. `memory_limit` caps the host memory of
    DataFusion's operators, in bytes or as a size such as `"4G"`.
    """

    def __init__(
        self, config: Mapping[str, object] | None = None, *, memory_limit: int | str | None = None
    ) -> None:
        settings = [(name, str(value)) for name, value in (config or {}).items()]
        limit = None if memory_limit is None else str(memory_limit)
        self._context = _native.Context(settings, limit)

    def sql(
        self,
        query: str,
        /,
        options: SQLOptions | None = None,
        param_values: Mapping[str, Any] | Sequence[Any] | None = None,
        **named_params: Any,
    ) -> DataFrame:
        """Plans a query. Other statements, such as `CREATE` and `INSERT`, run now.

        `$name` takes its value from the keywords or from `param_values`, and `$1` from a sequence
        given as `param_values`. A one-dimensional array is a vector. A DataFrame, a table of
        another library or a matrix is a relation. Of several statements, the last gives the rows.
        """
        if not isinstance(options, SQLOptions | None):
            raise TypeError("the second argument is SQLOptions: give parameters as param_values")
        if param_values is not None and not isinstance(param_values, Mapping):
            param_values = {str(place): value for place, value in enumerate(param_values, 1)}
        values = {**(param_values or {}), **named_params}
        tables = {
            name: self.from_arrow(values.pop(name))._frame
            for name in list(values)
            if _convert.is_table(values[name])
        }
        options = options or SQLOptions()
        allowed = (options.allow_ddl, options.allow_dml, options.allow_statements)
        row = _convert.to_row(values) if values else None
        return DataFrame(self._context.sql(query, allowed, row, tables))

    sql_with_options = sql

    def search_handle(
        self,
        index: str,
        *,
        k: int | None = None,
        radius: float | None = None,
        recall: float | None = None,
        algorithm: str | None = None,
        precision: str | None = None,
        filter: str | None = None,
        columns: Sequence[str] | None = None,
    ) -> SearchHandle:
        """Plans a search of a `VECTOR_INDEX` table, with the options and defaults of `ann_search`.

        `filter` is a SQL condition that applies before the search. `columns` are those of the
        index that the result has: by default, all but the vector.
        """
        options = {
            "k": k,
            "radius": radius,
            "recall": recall,
            "algorithm": algorithm,
            "precision": precision,
            "filter": filter,
            "columns": columns,
        }
        return SearchHandle(_native.Search(self._context, index, options))

    def status(self) -> dict[str, str]:
        """The rows of `cuda_status()`: the GPU that was found or why none was, and counters."""
        rows = self.sql("SELECT * FROM cuda_status()").to_pydict()
        return dict(zip(rows["name"], rows["value"], strict=True))

    def from_arrow(self, data: Any, name: str | None = None) -> DataFrame:
        """Wraps a table of PyArrow, pandas, Polars or any other library with Arrow's C interface.

        The memory is shared, so do not change it while queries run. `name` registers the table.
        """
        if not isinstance(data, DataFrame):
            data = DataFrame(self._context.read_arrow(_convert.to_table(data)))
        if name is None:
            return DataFrame(data._frame)
        self._context.register(name, data._frame)
        return self.table(name)

    from_pandas = from_polars = from_arrow

    def from_pydict(self, data: Mapping[str, Any], name: str | None = None) -> DataFrame:
        """Wraps columns. A NumPy matrix is a column with a vector in each row."""
        return self.from_arrow(data, name)

    def from_numpy(self, matrix: Any, name: str | None = None) -> DataFrame:
        """Wraps a matrix as the columns `id`, which counts from 0, and `vector`."""
        return self.from_arrow(matrix, name)

    def from_pylist(self, data: Sequence[Mapping[str, Any]], name: str | None = None) -> DataFrame:
        """Makes a table of rows. It has every column that any row has."""
        return self.from_arrow(pa.Table.from_struct_array(pa.array(data)), name)

    def create_dataframe(
        self,
        partitions: Iterable[Iterable[pa.RecordBatch]],
        name: str | None = None,
        schema: pa.Schema | None = None,
    ) -> DataFrame:
        """Wraps batches. They are divided among the cores anew."""
        batches = [batch for partition in partitions for batch in partition]
        return self.from_arrow(pa.Table.from_batches(batches, schema), name)

    def register_record_batches(
        self, name: str, partitions: Iterable[Iterable[pa.RecordBatch]]
    ) -> None:
        self.create_dataframe(partitions, name)

    def register_table(self, name: str, table: Any) -> None:
        """Names anything that `from_arrow` takes. A DataFrame becomes a view."""
        self.from_arrow(table, name)

    register_view = register_batch = register_table

    def deregister_table(self, name: str) -> None:
        self._context.deregister(name)

    def table(self, name: str) -> DataFrame:
        return DataFrame(self._context.table(name))

    def table_exist(self, name: str) -> bool:
        return self._context.table_exist(name)

    def session_id(self) -> str:
        return self._context.session_id()

    def enable_url_table(self) -> Self:
        """Changes nothing: `FROM 'file.parquet'` always works."""
        return self

    def read_parquet(
        self,
        path: Paths,
        *,
        schema: pa.Schema | None = None,
        table_partition_cols: PartitionColumns = (),
        file_extension: str | None = None,
    ) -> DataFrame:
        """Reads files, or those in a folder whose names end in `file_extension`."""
        return self._read("parquet", path, schema, table_partition_cols, file_extension, {})

    def read_csv(
        self,
        path: Paths,
        schema: pa.Schema | None = None,
        has_header: bool = True,
        delimiter: str | None = None,
        schema_infer_max_records: int | None = None,
        file_extension: str | None = None,
        table_partition_cols: PartitionColumns = (),
        file_compression_type: str | None = None,
        *,
        newlines_in_values: bool | None = None,
    ) -> DataFrame:
        """As `read_parquet`, for delimited text. Vectors arrive as text, for `to_vector`.

        `delimiter` is a comma by default, or a tab in a `.tsv` file.
        """
        options = {
            "has_header": has_header,
            "delimiter": delimiter and ord(delimiter),
            "newlines_in_values": newlines_in_values,
            "schema_infer_max_rec": schema_infer_max_records,
            "compression": file_compression_type,
        }
        return self._read("csv", path, schema, table_partition_cols, file_extension, options)

    def read_json(
        self,
        path: Paths,
        schema: pa.Schema | None = None,
        schema_infer_max_records: int | None = None,
        file_extension: str | None = None,
        table_partition_cols: PartitionColumns = (),
        file_compression_type: str | None = None,
        *,
        newline_delimited: bool = True,
    ) -> DataFrame:
        """As `read_parquet`, for JSON: an object on each line, or else one array of objects."""
        options = {
            "newline_delimited": newline_delimited,
            "schema_infer_max_rec": schema_infer_max_records,
            "compression": file_compression_type,
        }
        return self._read("json", path, schema, table_partition_cols, file_extension, options)

    def register_parquet(self, name: str, path: Paths, **options: Any) -> None:
        """Names what `read_parquet` gives."""
        self.register_table(name, self.read_parquet(path, **options))

    def register_csv(self, name: str, path: Paths, *arguments: Any, **options: Any) -> None:
        """Names what `read_csv` gives."""
        self.register_table(name, self.read_csv(path, *arguments, **options))

    def register_json(self, name: str, path: Paths, *arguments: Any, **options: Any) -> None:
        """Names what `read_json` gives."""
        self.register_table(name, self.read_json(path, *arguments, **options))

    def _read(
        self,
        kind: str,
        path: Paths,
        schema: pa.Schema | None,
        partitions: PartitionColumns,
        extension: str | None,
        options: Mapping[str, object],
    ) -> DataFrame:
        paths = [os.fspath(p) for p in ([path] if isinstance(path, str | os.PathLike) else path)]
        local = {path for path in paths if not _is_pattern(path) and "://" not in path}
        for name in local:
            os.stat(name)  # DataFusion would take a missing path for an empty folder.
        named = all(map(_names_its_ending, paths))
        if extension is None:
            extension = "" if named else f".{kind}"
        name = paths[0] if paths and named else f"file.{extension.lstrip('.')}"
        stem, ending = os.path.splitext(name)
        if kind != "parquet" and not options["compression"]:
            options = {**options, "compression": _COMPRESSIONS.get(ending)}
        is_tabbed = (stem if ending in _COMPRESSIONS else name).endswith(".tsv")
        if kind == "csv" and is_tabbed and options["delimiter"] is None:
            options = {**options, "delimiter": ord("\t")}
        paths = [_url(path) if path in local else path for path in paths]
        given = {f"format.{key}": str(value) for key, value in options.items() if value is not None}
        header = None if schema is None else schema.empty_table()
        folders = pa.schema(partitions).empty_table()
        return DataFrame(self._context.read_files(kind, extension, paths, given, header, folders))
