"""Tables and parameters in, and results out."""

import datetime
import gc
import importlib.util
import weakref
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from datafusion_cuda import PlanError, SessionContext

HAS_POLARS = importlib.util.find_spec("polars") is not None
MATRIX = np.random.default_rng(0).normal(size=(20_000, 8)).astype(np.float32)
IDS = np.arange(len(MATRIX))
QUERY = MATRIX[7] + np.float32(0.25)


def vectors() -> pa.Table:
    return pa.table({"id": IDS, "vector": pa.FixedSizeListArray.from_arrays(MATRIX.ravel(), 8)})


def polars_frame() -> object:
    return pytest.importorskip("polars").DataFrame({"id": IDS, "vector": MATRIX})


SOURCES: dict[str, Callable[[], Any]] = {
    "table": vectors,
    "batch": lambda: vectors().to_batches()[0],
    "reader": lambda: vectors().to_reader(777),
    "slices": lambda: pa.concat_tables([vectors().slice(0, 13), vectors().slice(13)]),
    "pandas": lambda: pd.DataFrame({"id": IDS, "vector": list(MATRIX)}),
    "polars": polars_frame,
    "dict": lambda: {"id": IDS, "vector": MATRIX},
    "matrix": lambda: MATRIX,
    "fortran": lambda: np.asfortranarray(MATRIX),
    "strided": lambda: np.repeat(MATRIX, 2, axis=0)[::2],
    "big-endian": lambda: MATRIX.astype(">f4"),
}


@pytest.mark.parametrize("source", [name for name in SOURCES if name != "polars" or HAS_POLARS])
def test_each_source_gives_the_same_neighbours(on_device: SessionContext, source: str) -> None:
    sql = "SELECT match_id, distance FROM knn_join($q, vector, $t, vector, k => 5) ORDER BY rank"
    table = on_device.from_arrow(SOURCES[source]())
    found = on_device.sql(sql, q=QUERY[None], t=table).to_numpy()
    distances = np.linalg.norm(MATRIX.astype(np.float64) - QUERY, axis=1)
    assert found["match_id"].tolist() == distances.argsort()[:5].tolist()
    np.testing.assert_allclose(found["distance"], np.sort(distances)[:5], rtol=1e-12)


@pytest.mark.parametrize("source", ["table", "polars", "dict", "matrix"])
def test_vectors_pass_through_without_a_copy(ctx: SessionContext, source: str) -> None:
    data = SOURCES[source]()
    original = data["vector"].to_numpy() if source == "polars" else MATRIX
    chunks = ctx.from_arrow(data).to_arrow_table()["vector"].chunks
    assert all(np.shares_memory(chunk.flatten().to_numpy(), original) for chunk in chunks)
    assert sum(map(len, chunks)) == len(MATRIX)


def test_a_table_keeps_its_array_alive_and_then_frees_it(ctx: SessionContext) -> None:
    matrix = MATRIX.copy()
    alive = weakref.ref(matrix)
    ctx.register_table("t", matrix)
    del matrix
    assert alive() is not None
    ctx.deregister_table("t")
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("rows", [0, 1, 8192, 8193, 100_001])
def test_a_scan_keeps_the_order(ctx: SessionContext, rows: int) -> None:
    matrix = np.arange(2.0 * rows).reshape(rows, 2)
    found = ctx.from_numpy(matrix).to_numpy()
    np.testing.assert_array_equal(found["vector"], matrix, strict=True)
    np.testing.assert_array_equal(found["id"], np.arange(rows), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8", "int64", "bool"])
def test_element_types(ctx: SessionContext, dtype: str) -> None:
    matrix = np.array([[0, 0, 1, 1], [1, 1, 0, 0]], dtype=dtype)
    found = ctx.sql("SELECT l2_distance(vector, $q) AS d FROM $t", t=matrix, q=matrix[0])
    assert found.to_pydict() == {"d": [0.0, 2.0]}


def test_masked_values_are_null(ctx: SessionContext) -> None:
    matrix = np.ma.masked_equal([[3.0, 4.0], [1.0, -9.0]], -9.0)
    found = ctx.sql("SELECT l2_distance(vector, [0, 0]) AS d FROM $t", t=matrix)
    assert found.to_pydict() == {"d": [5.0, None]}


def test_each_form_of_result(ctx: SessionContext) -> None:
    frame = ctx.sql("SELECT * FROM (VALUES (1, 'a', [1.0, 2.0]), (2, NULL, [3.0])) t(n, s, v)")
    columns = {"n": [1, 2], "s": ["a", None], "v": [[1.0, 2.0], [3.0]]}
    assert frame.to_pydict() == columns
    assert frame.to_pylist()[1] == {"n": 2, "s": None, "v": [3.0]}
    assert pa.table(frame).to_pydict() == columns
    assert pa.Table.from_batches(frame.collect()).to_pydict() == columns
    assert pa.Table.from_batches(list(frame)).to_pydict() == columns
    assert frame.to_pandas()["n"].tolist() == [1, 2]
    assert [row.tolist() for row in frame.to_numpy()["v"]] == columns["v"]
    assert frame.schema().names == ["n", "s", "v"]
    assert frame.limit(0).to_arrow_table().schema.names == ["n", "s", "v"]
    assert "| 1 | a | [1.0, 2.0] |" in repr(frame)
    polars = pytest.importorskip("polars")
    assert frame.to_polars().to_dict(as_series=False) == columns
    assert polars.DataFrame(frame).to_dict(as_series=False) == columns


def test_a_stream_does_not_run_ahead(ctx: SessionContext) -> None:
    reader = ctx.sql("SELECT * FROM range(1000000000000)").execute_stream()
    assert reader.read_next_batch()["value"][0].as_py() == 0


@pytest.mark.parametrize(
    "value",
    [7, 0.5, True, None, "x'; DROP TABLE t; --", b"\0", Decimal("1.5"), datetime.date(2020, 2, 29)],
)
def test_a_parameter_is_a_value(ctx: SessionContext, value: object) -> None:
    assert ctx.sql("SELECT $v AS v", v=value).to_pydict() == {"v": [value]}
    assert ctx.sql("SELECT $1 AS v", param_values=[value]).to_pydict() == {"v": [value]}


@pytest.mark.parametrize(
    "query",
    [
        [3, 4],
        (3.0, 4.0),
        np.array([3, 4], np.float16),
        np.array([3, 0, 4])[::2],
        pa.array([3.0, 4.0]),
        pa.chunked_array([[3.0], [4.0]]),
        pa.scalar([3.0, 4.0]),
        pd.Series([3.0, 4.0]),
    ],
)
def test_a_sequence_is_a_vector(ctx: SessionContext, query: object) -> None:
    assert ctx.sql("SELECT l2_distance([0, 0], $q) AS d", q=query).to_pydict() == {"d": [5.0]}


def test_parameters_reach_options_fractions_and_statements(on_device: SessionContext) -> None:
    on_device.sql("CREATE TABLE t AS SELECT * FROM $m WHERE id < $n", m=MATRIX, n=np.int32(5))
    graph = on_device.sql("SELECT * FROM knn_graph(t, vector, id, k => $k)", k=np.array(2))
    assert graph.count() == 10
    sql = "SELECT approx_percentile(id, $p) AS p FROM t"
    assert on_device.sql(sql, p=0.5).to_pydict() == {"p": [2.0]}
    assert on_device.sql(sql, p=np.array([0.25, 1])).to_pydict() == {"p": [[1.0, 4.0]]}


def test_a_table_parameter_leaves_no_table(ctx: SessionContext) -> None:
    assert ctx.sql("SELECT '$t' AS s FROM $t", t=MATRIX[:1]).to_pydict() == {"s": ["$t"]}
    with pytest.raises(PlanError):
        ctx.sql("SELECT missing FROM $t", t=MATRIX)
    tables = ctx.sql("SELECT * FROM information_schema.tables WHERE table_schema = 'public'")
    assert tables.count() == 0


def test_wrong_shapes_are_refused(ctx: SessionContext) -> None:
    with pytest.raises(TypeError, match=r"the shape \(2, 2, 2\)"):
        ctx.from_numpy(np.zeros((2, 2, 2)))
    with pytest.raises(ValueError, match=r"the shape is \(2, 0\)"):
        ctx.from_numpy(np.zeros((2, 0)))
    with pytest.raises(TypeError, match="but got str"):
        ctx.from_arrow("table")


def test_pandas_leaves_no_notes_on_results(ctx: SessionContext) -> None:
    frame = pd.DataFrame({"a": pd.array([1, 2], dtype="Int64")}, index=range(5, 7))
    found = ctx.from_pandas(frame).select("a / 4.0 AS a").sort("a DESC").to_pandas()
    assert found.to_dict() == {"a": {0: 0.5, 1: 0.25}}


def test_polars_column_of_nulls(ctx: SessionContext) -> None:
    frame = pytest.importorskip("polars").DataFrame({"a": [None, None]})
    assert ctx.from_polars(frame).to_pydict() == {"a": [None, None]}


def test_a_dict_is_a_struct(ctx: SessionContext) -> None:
    model = "SELECT gbdt_train(value, {x: value}, $given) FROM range(100)"
    sql = f"SELECT count(DISTINCT tree) AS trees FROM gbdt_trees(({model}))"
    assert ctx.sql(sql, given={"num_iterations": 3}).to_pydict() == {"trees": [3]}
