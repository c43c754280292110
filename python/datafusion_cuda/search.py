"""Searches an index again and again without planning a statement."""

from typing import Any

import numpy as np
import pyarrow as pa

from . import _convert, _native


class SearchHandle:
    """A search that `SessionContext.search_handle` has planned. Threads may share it."""

    def __init__(self, search: _native.Search) -> None:
        self._search = search

    def search(self, queries: Any) -> pa.RecordBatch:
        """The matches of one vector, or of each row of a matrix or an Arrow column of vectors.

        The columns are `query_row` (from 0), the index's, `rank` (from 1) and `distance`, and the
        rows come in the order of query and rank.
        """
        if not _convert.is_arrow_column(queries):
            queries = np.asanyarray(queries)
        if type(queries) is np.ndarray and queries.ndim == 1 and queries.dtype == np.float32:
            rows = self._search.search_one(queries)
        else:
            column = _convert.to_column(queries)
            is_one = pa.types.is_primitive(column.type)
            table = _convert.to_row({"v": column}) if is_one else pa.table({"v": column})
            rows = self._search.search(table)
        return pa.RecordBatchReader.from_stream(rows).read_next_batch()

    def refresh(self) -> None:
        """Takes in what other contexts and processes have changed. Its own context's are seen."""
        self._search.refresh()
