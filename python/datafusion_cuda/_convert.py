"""Python and NumPy values as Arrow, and back. Memory is shared wherever the layouts agree."""

from collections.abc import Mapping
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@runtime_checkable
class ArrowStream(Protocol):
    """A table of any library that has Arrow's C stream interface: PyArrow, pandas, Polars."""

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object: ...


def read(rows: ArrowStream) -> pa.Table:
    return pa.RecordBatchReader.from_stream(rows).read_all()


def is_arrow_column(value: object) -> bool:
    """Whether the value is a column that Arrow can take without NumPy's help."""
    return hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__")


def to_column(values: Any) -> pa.Array | pa.ChunkedArray:
    """A matrix becomes a column of vectors, one for each of its rows."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__arrow_c_stream__"):
        return pa.chunked_array(values)
    if is_arrow_column(values) or not hasattr(values, "__array__"):
        return pa.array(values)
    array = np.asanyarray(values)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.ndim == 1:
        return pa.array(array)
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(
            f"a column needs a value or a vector in each row, but the shape is {array.shape}"
        )
    flat = array.ravel() if np.ma.isMaskedArray(array) else np.asarray(array).ravel()
    return pa.FixedSizeListArray.from_arrays(pa.array(flat), array.shape[1])


def is_table(value: Any) -> bool:
    """Whether a parameter stands for a relation."""
    dimensions = len(getattr(value, "shape", ()))
    return dimensions == 2 or (
        dimensions == 0
        and hasattr(value, "__arrow_c_stream__")
        and not isinstance(value, pa.ChunkedArray)
    )


def to_table(data: Any) -> ArrowStream:
    """A matrix becomes the columns `id` and `vector`."""
    if isinstance(data, ArrowStream):
        # PyArrow takes Polars' columns of nulls, which arrow-rs refuses for their spare buffer.
        return cast(ArrowStream, pa.RecordBatchReader.from_stream(data))
    if isinstance(data, Mapping):
        return cast(
            ArrowStream, pa.table({name: to_column(values) for name, values in data.items()})
        )
    if hasattr(data, "__arrow_c_array__"):
        return cast(ArrowStream, pa.record_batch(data))
    if len(getattr(data, "shape", ())) == 2:
        return to_table({"id": np.arange(len(data), dtype=np.int64), "vector": data})
    raise TypeError(
        "a table is a PyArrow, pandas or Polars table, a dict of columns or a matrix, but got "
        + (f"the shape {data.shape}" if hasattr(data, "shape") else type(data).__name__)
    )


def to_row(values: Mapping[str, Any]) -> pa.Table:
    """One row, with a column for each parameter. A one-dimensional array is a vector."""

    def cell(value: Any) -> pa.Array:
        if isinstance(value, pa.Scalar):
            return pa.repeat(value, 1)
        if not is_arrow_column(value) and not getattr(value, "shape", ()):
            return pa.array([value[()] if isinstance(value, np.ndarray) else value])
        items = to_column(value)
        items = items.combine_chunks() if isinstance(items, pa.ChunkedArray) else items
        return pa.ListArray.from_arrays([0, len(items)], items)

    return pa.table({name: cell(value) for name, value in values.items()})


def to_numpy(column: pa.ChunkedArray) -> NDArray[Any]:
    """Lists of numbers that all have one length become a matrix."""
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = array.type
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and array.null_count == 0 and pa.types.is_primitive(kind.value_type):
        lengths = np.unique(array.value_lengths().to_numpy())
        if len(lengths) <= 1:
            width = lengths[0] if len(array) else getattr(kind, "list_size", 0)
            values = array.flatten().to_numpy(zero_copy_only=False)
            return np.asarray(values).reshape(len(array), width)
    return np.asarray(array.to_numpy(zero_copy_only=False))
