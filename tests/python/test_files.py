"""Files as other tools save them give the same results, or an error that names the cause."""

import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from datafusion_cuda import Error, SessionContext

# Each value is exact in half precision, and in NumPy's eight printed digits.
MATRIX = np.array([[1, 2.5, -3], [2.0**-7, 1200, 0], [4, 5, 6]])
VALUES = [1.5, None, 1234.25]
SQL = "SELECT approx_percentile(x, 0.5) AS x, array_agg(to_vector(v) ORDER BY id) AS v FROM '{}'"


def frame(vectors: Iterable[object] | None = None) -> pd.DataFrame:
    vectors = MATRIX.tolist() if vectors is None else list(vectors)
    return pd.DataFrame({"id": range(3), "x": VALUES, "v": vectors})


def polars_frame() -> pl.DataFrame:
    return pl.DataFrame({"id": range(3), "x": VALUES, "v": MATRIX})


def duck(path: Path) -> None:
    relation = duckdb.from_arrow(polars_frame()).select("id, x, v::FLOAT[3] AS v")
    relation.query("t", f"COPY t TO '{path}'")


def spreadsheet(path: Path) -> None:
    rows = ['0,1.5,"[1, 2.5, -3]"', '1,," [7.8125E-03,1.2E+03,0] "', '2,1234.25,"{4,5,6}"']
    path.write_text("\r\n".join(["id,x,v", *rows, ""]), encoding="utf-8-sig", newline="")


WRITERS: dict[str, Callable[[Path], object]] = {
    "lists.csv": lambda path: frame().to_csv(path),
    "lists.csv.gz": lambda path: frame().to_csv(path),
    "lists.tsv": lambda path: frame().to_csv(path, sep="\t"),
    "arrays.csv": lambda path: frame(MATRIX).to_csv(path),
    "tuples.csv": lambda path: frame(map(tuple, MATRIX.tolist())).to_csv(path),
    "numpy-scalars.csv": lambda path: frame(map(list, MATRIX.astype("f4"))).to_csv(path),
    "pandas.json": lambda path: frame().to_json(path, orient="records", lines=True),
    "pandas.jsonl": lambda path: frame().to_json(path, orient="records", lines=True),
    "pandas.parquet": lambda path: frame(MATRIX.astype("f4")).to_parquet(path),
    "halves.parquet": lambda path: frame(MATRIX.astype("f2")).to_parquet(path),
    "polars.ndjson": lambda path: polars_frame().write_ndjson(path),
    "polars.parquet": lambda path: polars_frame().write_parquet(path),
    "polars.arrow": lambda path: polars_frame().write_ipc(path),
    "duckdb.csv": duck,
    "duckdb.json": duck,
    "duckdb.parquet": duck,
    "spreadsheet.csv": spreadsheet,
}

LONG = np.arange(3 * 1536.0).reshape(3, -1)
REFUSED: dict[str, tuple[Callable[[Path], object], str]] = {
    "shortened.csv": (lambda path: frame(LONG).to_csv(path), "NumPy prints only the ends"),
    "wrapped.csv": (lambda path: frame(LONG[:, :999]).to_csv(path), "newlines_in_values"),
    "german.csv": (lambda path: frame().to_csv(path, sep=";", decimal=","), "delimiter ';'"),
    "commas.csv": (lambda path: frame().to_csv(path, decimal=","), "such as NA or 1,5"),
    "na.csv": (lambda path: frame().to_csv(path, na_rep="NA"), "such as NA"),
    "utf16.csv": (lambda path: frame().to_csv(path, encoding="utf-16"), "Save the file as UTF-8"),
    "records.json": (lambda path: frame().to_json(path, orient="records"), "newline_delimited"),
    "indented.json": (
        lambda path: frame().to_json(path, orient="records", indent=2),
        "newline_del",
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_results(ctx: SessionContext, tmp_path: Path, name: str) -> None:
    WRITERS[name](tmp_path / name)
    assert ctx.sql(SQL.format(tmp_path / name)).to_pylist() == [
        {"x": 617.875, "v": MATRIX.tolist()}
    ]


@pytest.mark.parametrize("name", REFUSED)
def test_the_cause_is_named(ctx: SessionContext, shell: Path, tmp_path: Path, name: str) -> None:
    write, cause = REFUSED[name]
    write(tmp_path / name)
    sql = SQL.format(tmp_path / name)
    with pytest.raises(Error, match=cause):
        ctx.sql(sql).collect()
    assert cause in subprocess.run([shell, "-c", sql], capture_output=True, text=True).stderr


def test_the_remedies_work(ctx: SessionContext, tmp_path: Path) -> None:
    for name, kind, options, wanted in [
        ("wrapped.csv", "CSV", "newlines_in_values true, schema_infer_max_rec 0", LONG[:, :999]),
        ("records.json", "JSON", "newline_delimited false", MATRIX),
    ]:
        path = tmp_path / name
        REFUSED[name][0](path)
        ctx.sql(f"CREATE EXTERNAL TABLE t STORED AS {kind} LOCATION '{path}' OPTIONS ({options})")
        found = ctx.sql("SELECT to_vector(v) AS v FROM t ORDER BY id").to_numpy()
        np.testing.assert_array_equal(found["v"], wanted)
        ctx.deregister_table("t")


def test_values_after_the_first_rows_are_kept(ctx: SessionContext, tmp_path: Path) -> None:
    late = pd.DataFrame({"id": range(3000), "x": [None] * 2000 + [1.5] * 1000})
    late.to_csv(tmp_path / "a.csv")
    late["whole_at_first"] = pd.array([1] * 2000 + [1.5] * 1000, dtype=object)
    late.to_json(tmp_path / "a.json", orient="records", lines=True)
    for table in [ctx.read_csv(tmp_path / "a.csv"), ctx.sql(f"SELECT * FROM '{tmp_path}/a.csv'")]:
        assert table.aggregate([], "sum(x) AS x").to_pylist() == [{"x": 1500}]
    sums = ctx.read_json(tmp_path / "a.json").aggregate([], "sum(x) + sum(whole_at_first) AS x")
    assert sums.to_pylist() == [{"x": 1500 + 3500}]


def test_every_path_has_a_say_in_the_types(ctx: SessionContext, tmp_path: Path) -> None:
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n')
    (tmp_path / "b.jsonl").write_text('{"x": 2.5, "y": 3}\n')
    both = ctx.read_json([tmp_path / "a.jsonl", tmp_path / "b.jsonl"])
    assert both.sort("x").to_pydict() == {"x": [1, 2.5], "y": [None, 3]}
    assert ctx.read_json(tmp_path / "a*.jsonl").count() == 1
    for name, text in {"a.csv": "a,b\n1,2\n", "b.csv": "x,y\n3.5,z\n", "c.csv": ""}.items():
        (tmp_path / name).write_text(text)
    both = ctx.read_csv([tmp_path / f"{name}.csv" for name in "cab"])
    assert both.sort("a").to_pydict() == {"a": [1, 3.5], "b": ["2", "z"]}


def test_names_mean_what_they_say(ctx: SessionContext, tmp_path: Path) -> None:
    (tmp_path / "data1.csv").write_text("a,b\n0,0\n")
    wanted = pd.DataFrame({"a": [1], "b": [2]})
    for name in ["data[1].csv", "100% é #1.csv", "a.tsv", "a.tsv.gz", "a.csv.gz", "x.tsv.csv"]:
        wanted.to_csv(tmp_path / name, sep="\t" if "a.tsv" in name else ",", index=False)
        assert ctx.read_csv(tmp_path / name).to_pylist() == [{"a": 1, "b": 2}], name
    (tmp_path / "x.txt").write_text("not,these,rows\n1,2,3\n")
    for pattern in ["*.csv.gz", "x.*"]:
        assert ctx.read_csv(tmp_path / pattern).to_pylist() == [{"a": 1, "b": 2}], pattern
    assert ctx.read_csv(tmp_path / "a.csv.gz", file_extension="gz").count() == 1


def test_categoricals_in_several_row_groups(ctx: SessionContext, tmp_path: Path) -> None:
    """pandas gives 100 categories keys of one byte, and each row group has its own dictionary."""
    ids = np.arange(20_000)
    names = pd.Categorical([f"c{number:02}" for number in ids * 7 % 100])
    rows = pd.DataFrame({"id": ids, "c": names, "v": [[1.0]] * len(ids)})
    rows.to_parquet(tmp_path / "t.parquet", row_group_size=5000)
    ctx.register_parquet("t", tmp_path / "t.parquet")
    train = "SELECT gbdt_train(id, {{c: {}}}, {{num_iterations: 1}}) AS m FROM t GROUP BY id % 2"
    coded, plain = (ctx.sql(train.format(c)).sort("m").to_pylist() for c in ("c", "c::TEXT"))
    assert coded == plain
    join = "SELECT match_id % 100 AS n FROM knn_join((SELECT [0] AS v), v, t, v, k => 1, id => c)"
    assert ctx.sql(join).to_pylist() == [{"n": 0}]
