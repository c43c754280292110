"""Indexes from Python: the search handle, and `ann_search`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist

from datafusion_cuda import ExecutionError, PlanError, SessionContext

BASE = np.random.default_rng(1).normal(size=(3000, 16)).astype(np.float32)
QUERIES = BASE[:20] + np.float32(0.5)
DISTANCES = cdist(QUERIES, BASE)
NEAREST = DISTANCES.argsort()[:, :10]


def build(context: SessionContext, location: object = "memory://ix") -> None:
    context.from_numpy(BASE, "base")
    options = "OPTIONS ('from' 'base', 'algorithm' 'ivf')"
    context.sql(f"CREATE EXTERNAL TABLE ix STORED AS VECTOR_INDEX LOCATION '{location}' {options}")


def test_each_form_of_query(on_device: SessionContext) -> None:
    build(on_device)
    handle, first = on_device.search_handle("ix", recall=1), QUERIES[0]
    strided = np.asfortranarray(QUERIES)[0]
    for query in [first, strided, first.astype(float), first.tolist(), pa.array(first)]:
        found = handle.search(query)
        assert found.schema.names == ["query_row", "id", "rank", "distance"]
        assert found["id"].to_pylist() == NEAREST[0].tolist()
        np.testing.assert_allclose(found["distance"], DISTANCES[0, NEAREST[0]], rtol=1e-12)
    rows = QUERIES.tolist()
    for queries in [QUERIES, rows, pa.chunked_array([rows[:7], rows[7:]])]:
        found = handle.search(queries)
        assert found["id"].to_pylist() == NEAREST.ravel().tolist()
        assert found["query_row"].to_pylist() == np.repeat(range(20), 10).tolist()
    assert handle.search(QUERIES[:0]).num_rows == 0
    with ThreadPoolExecutor(4) as pool:
        ids = [found["id"].to_pylist() for found in pool.map(handle.search, QUERIES)]
    assert ids == NEAREST.tolist()


def test_filters_apply_before_the_search(on_device: SessionContext) -> None:
    build(on_device)
    wanted = DISTANCES[0, :50].argsort()[:3].tolist()
    handle = on_device.search_handle("ix", k=3, recall=1, filter="id < 50", columns=["vector"])
    assert handle.search(QUERIES[0])["vector"].to_pylist() == BASE[wanted].tolist()
    found = on_device.table("ix").filter("id < 50").ann_search("vector", QUERIES[0], k=3, recall=1)
    assert found.sort("rank").to_pydict()["id"] == wanted
    sql = "SELECT id FROM ann_search((SELECT * FROM ix WHERE id < $n), vector, $q, 3, recall => 1)"
    assert on_device.sql(f"{sql} ORDER BY rank", n=50, q=QUERIES[0]).to_pydict()["id"] == wanted


def test_the_index_is_used(ctx: SessionContext, capsys: pytest.CaptureFixture[str]) -> None:
    build(ctx)
    ctx.table("ix").filter("id < 50").ann_search("vector", QUERIES[0]).explain()
    ctx.from_numpy(QUERIES).knn_join("vector", ctx.table("ix"), "vector").explain()
    ctx.sql("SELECT * FROM ann_search($t, vector, $q)", t=ctx.table("ix"), q=QUERIES[0]).explain()
    assert capsys.readouterr().out.count("index=") == 3


def test_changes_are_seen(ctx: SessionContext, tmp_path: Path) -> None:
    build(ctx, f"{tmp_path}/")
    handle = ctx.search_handle("ix", k=1, recall=1)
    ctx.sql("INSERT INTO ix SELECT id + 5000, vector FROM $new", new=QUERIES[:1])
    assert handle.search(QUERIES[0])["id"].to_pylist() == [5000]
    other = SessionContext()
    other.sql(f"CREATE EXTERNAL TABLE ix STORED AS VECTOR_INDEX LOCATION '{tmp_path}/'")
    other.sql("DELETE FROM ix WHERE id = $id", id=5000)
    handle.refresh()
    assert handle.search(QUERIES[0])["id"].to_pylist() == [NEAREST[0, 0]]


def test_errors(ctx: SessionContext) -> None:
    build(ctx)
    with pytest.raises(PlanError, match="'base' is not one"):
        ctx.search_handle("base")
    with pytest.raises(PlanError, match="recall"):
        ctx.search_handle("ix", recall=2)
    for query in [QUERIES[0, :3], QUERIES[:, :3]]:
        with pytest.raises(ExecutionError, match="length"):
            ctx.search_handle("ix").search(query)
