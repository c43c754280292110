"""The package's context and DataFrame: statements, steps, errors, threads and signals."""

import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import datafusion_cuda
from datafusion_cuda import DataFrame, ExecutionError, PlanError, SessionContext, SQLOptions


def points(ctx: SessionContext) -> DataFrame:
    vectors = np.array([[0.0, 0], [1, 0], [3, 0], [7, 0]])
    return ctx.from_pydict({"id": [0, 1, 2, 3], "Zone": list("abab"), "v": vectors})


def rows(frame: DataFrame) -> list[tuple[object, ...]]:
    return [tuple(row.values()) for row in frame.to_pylist()]


def run_python(code: str) -> str:
    """Runs in a process of its own, which nothing in the environment points to this Python."""
    keep = {name: os.environ[name] for name in ["PYTHONPATH", "HOME"] if name in os.environ}
    command = [sys.executable, "-c", "import datafusion_cuda as dc\n" + code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=keep)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_steps(ctx: SessionContext) -> None:
    frame = points(ctx).with_column("d", "l2_distance(v, [0, 0])").filter("id > 0", "d < 9")
    summary = frame.aggregate("Zone", ["approx_percentile(d, 0.5) AS median", "count(*) AS n"])
    assert rows(summary.sort("median DESC")) == [("b", 4.0, 2), ("a", 3.0, 1)]
    renamed = frame.drop("v", "d").with_column_renamed("Zone", "A.z").sort("id").limit(1, 1)
    assert renamed.to_pylist() == [{"id": 2, "A.z": "a"}]
    assert frame["Zone"].union(frame["Zone"]).count() == 6
    assert rows(frame["Zone"].cache().distinct().sort("Zone")) == [("a",), ("b",)]


@pytest.mark.parametrize(
    ("how", "wanted"),
    [
        ("inner", [(2, "b", "x")]),
        ("left", [(1, "a", None), (2, "b", "x")]),
        ("right", [(2, "b", "x"), (3, None, "y")]),
        ("full", [(1, "a", None), (2, "b", "x"), (3, None, "y")]),
        ("semi", [(2, "b")]),
        ("anti", [(1, "a")]),
    ],
)
def test_join(ctx: SessionContext, how: str, wanted: list[tuple[object, ...]]) -> None:
    left = ctx.from_pydict({"id": [1, 2], "l": ["a", "b"]})
    right = ctx.from_pylist([{"id": 2, "r": "x"}, {"id": 3, "r": "y"}])
    assert rows(left.join(right, "id", how).sort("id")) == wanted  # type: ignore[arg-type]


def test_neighbour_methods(on_device: SessionContext) -> None:
    every = points(on_device)
    last = every.filter("id = 3")
    joined = last.knn_join("v", every, "v", k=2, id="id", partition_by=["Zone"], radius=None)
    assert rows(joined.sort("rank").select("match_id", "distance")) == [(3, 0.0), (1, 6.0)]
    graph = every.knn_graph("v", "id", k=1, include_self=False, metric="l1")
    assert rows(graph.sort("src")["dst"]) == [(1,), (0,), (1,), (2,)]
    groups = every.near_duplicates("v", "id", 2).sort("id")
    assert groups.to_pydict()["cluster_id"] == [0, 0, 0, 3]
    matrix = last.pairwise_distances("v", every, "v", "id").to_numpy()["distances"]
    assert matrix.tolist() == [[7, 6, 4, 0]]


def test_plans_print(ctx: SessionContext, capsys: pytest.CaptureFixture[str]) -> None:
    ctx.sql("EXPLAIN SELECT 1").show()
    points(ctx).knn_graph("v", "id").explain(analyze=True)
    printed = capsys.readouterr().out
    assert "physical_plan" in printed and "device=" in printed


def test_a_deep_expression_does_not_end_the_interpreter() -> None:
    code = "print(dc.SessionContext().sql(f\"SELECT {'1 + ' * 3000} 0 AS n\").to_pydict())"
    assert run_python(code) == "{'n': [3000]}"


def test_a_write_runs_at_once_and_once(ctx: SessionContext) -> None:
    ctx.register_table("t", pa.table({"x": [1]}))
    inserted = ctx.sql("INSERT INTO t VALUES (2); INSERT INTO t VALUES (3), (4)")
    assert ctx.table("t").count() == 4
    assert inserted.to_pydict() == inserted.to_pydict() == {"count": [2]}
    ctx.sql("SELECT 5 AS x").write_table("t")
    assert ctx.table("t").count() == 5


def test_an_analysed_write_runs_once(ctx: SessionContext) -> None:
    ctx.sql("CREATE TABLE log (a INT)")
    frame = ctx.sql("EXPLAIN ANALYZE INSERT INTO log VALUES (1)")
    assert ctx.table("log").count() == 1
    assert frame.to_pylist() == frame.to_pylist()
    assert ctx.table("log").count() == 1


def test_options_forbid_writes(ctx: SessionContext) -> None:
    ctx.sql("CREATE TABLE t AS VALUES (1)")
    read_only = SQLOptions().with_allow_ddl(False).with_allow_dml(False)
    for sql in ["DROP TABLE t; SELECT 1", "INSERT INTO t VALUES (2)"]:
        with pytest.raises(PlanError, match="not supported"):
            ctx.sql(sql, read_only)
    assert ctx.sql("SELECT * FROM t", read_only).count() == 1


def test_files(ctx: SessionContext, tmp_path: Path) -> None:
    frame, wanted = points(ctx).select("id", "Zone"), [(0, "a"), (1, "b"), (2, "a"), (3, "b")]
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_csv(tmp_path / "a.csv", with_header=True)
    frame.to_pandas().to_csv(tmp_path / "a.csv.gz")
    frame.write_json(tmp_path / "a.json")
    ctx.register_parquet("p", tmp_path)
    ctx.register_csv("c", tmp_path / "a.csv")
    ctx.register_json("j", [tmp_path / "a.json"])
    ctx.register_csv("z", tmp_path / "a.csv.gz")
    for name in "pcjz":
        assert rows(ctx.table(name).select("id", "Zone").sort("id")) == wanted
    with pytest.raises(FileNotFoundError):
        ctx.read_parquet(tmp_path / "b.parquet")


def test_errors_have_their_classes(ctx: SessionContext) -> None:
    for sql in ["SELEC 1", "", "SELECT * FROM missing", "SET cuda.device = 'tpu'"]:
        with pytest.raises(PlanError):
            ctx.sql(sql)
    with pytest.raises(PlanError, match="there is no setting"):
        SessionContext({"cuda.devise": "cpu"})
    with pytest.raises(PlanError, match="no option 'kk'"):
        points(ctx).knn_graph("v", "id", kk=1)
    mismatched = points(ctx).select("l2_distance(v, [1, 2, 3])")
    with pytest.raises(ExecutionError, match="same length"):
        mismatched.collect()
    with pytest.raises(ExecutionError):
        list(mismatched)
    cramped = SessionContext(memory_limit="64K")
    with pytest.raises(datafusion_cuda.OutOfMemoryError):
        cramped.from_numpy(np.ones((100_000, 8))).knn_graph("vector", "id").collect()


def test_threads_share_a_context(on_device: SessionContext) -> None:
    def median(count: int) -> object:
        sql = "SELECT approx_percentile(x, 0.5) AS m FROM $t"
        return on_device.sql(sql, t=pa.table({"x": range(count)})).to_pylist()[0]["m"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(median, range(1, 65))) == [n / 2 for n in range(64)]


@pytest.mark.parametrize("finish", ["frame.collect()", "list(frame)", "frame.cache()"])
def test_ctrl_c_cancels_a_query(finish: str) -> None:
    """The timer's thread can send the signal only if the query has released the GIL."""
    code = f"""
import os, signal, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)
ctx = dc.SessionContext()
frame = ctx.sql("SELECT approx_percentile(value, 0.5) FROM range(1000000000000)")
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    {finish}
except KeyboardInterrupt:
    time.sleep(1)
    before = time.process_time()
    time.sleep(0.3)
    print(time.process_time() - before < 0.05, ctx.sql("SELECT 1").count())
"""
    assert run_python(code) == "True 1"


def test_a_forked_child_gets_an_error_and_does_not_hang() -> None:
    code = """
import os
dc.SessionContext().sql("SELECT 1")
if os.fork() == 0:
    try:
        dc.SessionContext().sql("SELECT 1")
    except dc.ExecutionError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "'spawn'" in run_python(code)


def test_nvrtc_is_found_beside_the_package() -> None:
    nvidia = pytest.importorskip("nvidia")
    found = Path(run_python("print(dc._native.find_nvrtc(13))"))
    assert any(found.is_relative_to(folder) for folder in nvidia.__path__)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="no PyTorch")
def test_beside_pytorch(on_device: SessionContext) -> None:
    torch = importlib.import_module("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for seed in range(2):
        torch.manual_seed(seed)
        base = torch.randn(5000, 64, dtype=torch.float64, device=device)
        frame = on_device.from_numpy(base.cpu())
        found = frame.filter("id < 9").knn_join("vector", frame, "vector", k=5)
        matches = found.sort("query_id", "rank").to_pydict()["match_id"]
        wanted = torch.cdist(base[:9], base).topk(5, largest=False).indices
        assert matches == wanted.flatten().tolist()
