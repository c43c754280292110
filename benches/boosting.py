"""Boosted-tree benchmarks. A model is checked by its loss on rows that it was not trained on."""

import importlib.util
import time
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pyarrow as pa

import workloads
from engines import PARTITIONS
from harness import Bench, Job, Options, Report, Table, require
from workloads import Array

ROWS = 10_000_000
FEATURES = 28
STRUCT = "{" + ", ".join(f"f{index}: f{index}" for index in range(FEATURES)) + "}"
LABELS = {"regression": "y", "binary": "label"}
# XGBoost's losses on the GPU, at the default size and seed.
PEER_LOSSES = {
    ("regression", 100): 0.954,
    ("regression", 500): 0.714,
    ("binary", 100): 0.449,
    ("binary", 500): 0.352,
}


def jobs(options: Options) -> Iterator[Job | Report]:
    rows = options.rows or ROWS
    data = cache(partial(workloads.regression, rows + rows // 10, options.seed))

    def table(name: str, part: slice) -> Table:
        def column(index: int) -> Array:
            return np.ascontiguousarray(data()[part, index])

        columns = {f"f{index}": partial(column, index) for index in range(FEATURES)}
        y = partial(column, FEATURES)
        return Table(name, {**columns, "y": y, "label": lambda: (y() > 0).astype(np.int8)})

    tables = [table("training", slice(rows)), table("held_out", slice(rows, None))]
    is_default = rows == ROWS and options.seed == 0
    targets = (("B1", "regression", 600, 2400), ("B2", "binary", 700, 2800))
    for name, objective, *milliseconds in targets:
        for trees, target in zip((100, 500), milliseconds, strict=True):
            peer = PEER_LOSSES[objective, trees] if is_default else None
            check = partial(check_model, objective, peer)
            yield Job(f"{name}-{trees}", tables, train(objective, trees), check, f"gpu {target}")

    sql = f"SELECT y, gbdt_predict((SELECT model FROM stored), {STRUCT}) AS p FROM held_out"
    store = f"CREATE OR REPLACE TABLE stored AS {train('regression', 500)}"
    yield Job("B3", tables, sql, check_predictions, "gpu 12", setup=[store])
    yield Report("B4", [], lambda _: lightgbm_time(data()[:rows], data()[rows:]))


def train(objective: str, trees: int) -> str:
    options = f"objective: '{objective}', num_iterations: {trees}, max_depth: 8, max_bin: 256"
    return f"SELECT gbdt_train({LABELS[objective]}, {STRUCT}, {{{options}}}) AS model FROM training"


def check_model(objective: str, peer: float | None, answer: pa.Table, bench: Bench) -> str:
    measure = {
        "regression": "sqrt(avg(pow(p - y, 2)))",
        "binary": "-avg(ln(CASE WHEN label = 1 THEN p ELSE 1 - p END))",
    }[objective]
    scored = f"SELECT y, label, gbdt_predict((SELECT model FROM m), {STRUCT}) AS p FROM held_out"
    loss = bench.answer("auto", f"SELECT {measure} FROM ({scored})", m=answer)[0][0].as_py()
    require(peer is None or loss <= 1.01 * peer, f"the loss {loss:.4f} is over XGBoost's {peer}")
    return f"held-out loss {loss:.4f}"


def check_predictions(answer: pa.Table, _: Bench) -> str:
    y, predictions = answer["y"].to_numpy(), answer["p"].to_numpy()
    error = float(np.sqrt(np.mean((predictions - y) ** 2)))
    require(error < y.std(), "the predictions are no better than the mean")
    return f"RMSE {error:.4f}"


def lightgbm_time(training: Array, held_out: Array) -> None:
    """The peer of B1-100 on the CPU, binning included."""
    if not importlib.util.find_spec("lightgbm"):
        print("B4: LightGBM is not installed")
        return
    import lightgbm

    x, y = np.ascontiguousarray(training[:, :FEATURES]), training[:, FEATURES].copy()
    settings = {"max_depth": 8, "num_leaves": 256, "num_threads": PARTITIONS, "verbose": -1}
    start = time.perf_counter()
    booster = lightgbm.train(settings, lightgbm.Dataset(x, y), 100)
    seconds = time.perf_counter() - start
    errors = np.asarray(booster.predict(held_out[:, :FEATURES])) - held_out[:, FEATURES]
    loss = np.sqrt(np.mean(errors**2))
    print(f"B4: LightGBM takes {seconds * 1e3:.0f} ms for B1-100; held-out loss {loss:.4f}")
