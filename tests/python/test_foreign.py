"""The extension in a context of the `datafusion` package."""

from pathlib import Path

import datafusion
import numpy as np
import pyarrow as pa
import pytest

import datafusion_cuda


@pytest.fixture
def theirs() -> datafusion.SessionContext:
    context = datafusion.SessionContext()
    datafusion_cuda.register(context)
    x = np.arange(30_000) % 101
    context.from_arrow(pa.table({"g": np.arange(len(x)) % 3, "x": x, "y": x > 50}), "t")
    return context


def value(context: datafusion.SessionContext, sql: str) -> object:
    return context.sql(sql).to_arrow_table()[0][0].as_py()


def test_percentiles(theirs: datafusion.SessionContext) -> None:
    x, p = np.arange(30_000) % 101, [0.1, 0.5]
    grouped = theirs.sql(
        "SELECT approx_percentile(x, [0.1, 0.5]) AS p FROM t GROUP BY g ORDER BY g"
    )
    assert grouped.to_pydict()["p"] == [np.quantile(x[g::3], p).tolist() for g in range(3)]
    assert value(theirs, "SELECT tdigest_percentile(tdigest(x), 0.5) FROM t") == np.median(x)
    assert value(theirs, "SELECT approx_percentile(DISTINCT x, 0.5) FROM t WHERE x < 4") == 1.5
    assert value(theirs, "SELECT approx_percentile(x, 1) FILTER (WHERE x < 9) FROM t") == 8
    sliding = """SELECT approx_percentile(x, 0.5) OVER (ORDER BY x ROWS 1 PRECEDING) AS p
                 FROM (VALUES (1), (3), (9)) v(x) ORDER BY x"""
    assert theirs.sql(sliding).to_pydict() == {"p": [1, 2, 6]}
    with pytest.raises(Exception, match="constant"):
        value(theirs, "SELECT approx_percentile(x, g / 3.0) FROM t")


def test_distances(theirs: datafusion.SessionContext) -> None:
    assert value(theirs, "SELECT max(l1_distance([x, 0], to_vector('[0, 2]'))) FROM t") == 102
    assert value(theirs, "SELECT minkowski_distance([0, 0], [3, 4], 1)") == 7
    with pytest.raises(Exception, match="same length"):
        value(theirs, "SELECT l2_distance([x], [1, 2]) FROM t")


def test_a_large_model_is_not_copied_for_each_row(theirs: datafusion.SessionContext) -> None:
    options = "{objective: 'binary', num_iterations: 20}"
    model = value(theirs, f"SELECT gbdt_train(y, {{x: x}}, {options}) FROM t")
    theirs.from_pydict({"model": [f"{model}{chr(10) * 1_000_000}"]}, "m")
    right = "SELECT count(*) FROM t WHERE (gbdt_predict((SELECT model FROM m), {x: x}) > 0.5) = y"
    assert value(theirs, right) == 30_000


def test_status(theirs: datafusion.SessionContext) -> None:
    assert value(theirs, "SELECT count(*) FROM cuda_status() WHERE name = 'available'") == 1


def test_other_contexts_and_versions_are_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(TypeError, match="has the extension already"):
        datafusion_cuda.register(datafusion_cuda.SessionContext())  # type: ignore[arg-type]
    monkeypatch.setattr(datafusion, "__version__", "54.0.0")
    with pytest.raises(datafusion_cuda.Error, match="needs datafusion 55, but 54"):
        datafusion_cuda.register(datafusion.SessionContext())


def test_vector_files(theirs: datafusion.SessionContext, tmp_path: Path) -> None:
    np.save(tmp_path / "a.npy", np.array([[0, 1], [3, 4]], np.float32))
    theirs.sql(f"CREATE EXTERNAL TABLE a STORED AS NPY LOCATION '{tmp_path}/a.npy'")
    assert value(theirs, "SELECT l2_distance(vector, [0, 0]) FROM a WHERE id = 1") == 5


def test_a_call_without_arguments_is_an_error(theirs: datafusion.SessionContext) -> None:
    with pytest.raises(Exception, match="gbdt_predict"):
        value(theirs, "SELECT gbdt_predict()")
