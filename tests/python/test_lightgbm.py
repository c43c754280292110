"""Models in both directions, and held-out losses, against LightGBM itself."""

import json
import subprocess
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import numpy.typing as npt
import pandas as pd
import pytest

Values = npt.NDArray[np.float64]
ROWS = 20_000
OBJECTIVES: dict[str, dict[str, Any]] = {
    "regression": {"objective": "regression"},
    "binary": {"objective": "binary"},
    "multiclass": {"objective": "multiclass", "num_class": 3},
}
FEATURES = "{x: x, holes: holes, zeros: zeros, town: town, size: size}"


def features(seed: int, rows: int = ROWS) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    towns = [f"town {index}=é" for index in range(70)]
    return pd.DataFrame(
        {
            "x": rng.normal(size=rows),
            "holes": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
            "zeros": np.maximum(rng.normal(size=rows), 0),
            "town": pd.Categorical.from_codes(rng.integers(-1, 70, rows), towns),
            "size": pd.Categorical.from_codes(rng.integers(0, 3, rows), ["s", "m", "l"]),
        }
    )


def signal(frame: pd.DataFrame) -> Values:
    kinds = np.sin(frame["town"].cat.codes) + frame["size"].cat.codes / 2
    values = np.sin(2 * frame["x"]) + frame["holes"].fillna(2) * frame["zeros"] + kinds
    return np.asarray(values, np.float64)


def labels(frame: pd.DataFrame, objective: str, seed: int) -> Values:
    noisy = signal(frame) + np.random.default_rng([seed, 1]).normal(size=len(frame))
    cuts = {"binary": [0.5], "multiclass": [0.0, 1.5]}.get(objective)
    return noisy if cuts is None else np.digitize(noisy, cuts).astype(np.float64)


def column(shell: Path, folder: Path, frame: pd.DataFrame, select: str) -> list[Any]:
    frame.assign(id=range(len(frame))).to_parquet(folder / "t.parquet")
    command = [str(shell), "-q", "--format", "json", "-c", select.replace("$t", "'t.parquet'")]
    return [row["out"] for row in json.loads(subprocess.check_output(command, cwd=folder))]


def train(shell: Path, folder: Path, frame: pd.DataFrame, y: Values, **options: object) -> str:
    struct = ", ".join(f"{name}: {value!r}" for name, value in options.items())
    select = f"SELECT gbdt_train(y, {FEATURES}, {{{struct}}}) AS out FROM $t"
    return str(column(shell, folder, frame.assign(y=y), select)[0])


def predict(shell: Path, folder: Path, model: str, frame: pd.DataFrame) -> Values:
    pd.DataFrame({"model": [model]}).to_parquet(folder / "m.parquet")
    function = "gbdt_predict_proba" if "=multiclass" in model else "gbdt_predict"
    call = f"{function}((SELECT model FROM 'm.parquet'), {FEATURES})"
    return np.array(column(shell, folder, frame, f"SELECT {call} AS out FROM $t ORDER BY id"))


def fit_lightgbm(frame: pd.DataFrame, y: Values, **options: object) -> lightgbm.Booster:
    like_ours = {"max_depth": 6, "num_leaves": 64, "verbose": -1}
    return lightgbm.train(like_ours | options, lightgbm.Dataset(frame, y))


def loss(objective: str, predictions: Values, y: Values) -> float:
    if objective == "regression":
        return float(np.sqrt(np.mean((predictions - y) ** 2)))
    if objective == "binary":
        predictions = np.column_stack([1 - predictions, predictions])
    return float(-np.mean(np.log(predictions[np.arange(len(y)), y.astype(int)])))


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        *OBJECTIVES.items(),
        ("regression", {"zero_as_missing": True}),
        ("regression", {"use_missing": False}),
        ("regression", {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}),
        ("binary", {"objective": "poisson"}),
        ("binary", {"objective": "binary", "sigmoid": 0.5}),
        ("multiclass", {"objective": "multiclassova", "num_class": 3}),
    ],
)
def test_we_score_its_models(
    shell: Path, tmp_path: Path, objective: str, options: dict[str, Any]
) -> None:
    frame, held_out = features(0), features(1, 2_000)
    held_out.loc[::7, ["x", "zeros"]] = np.nan
    booster = fit_lightgbm(frame, labels(frame, objective, 0), num_iterations=20, **options)
    text, expected = booster.model_to_string(), np.asarray(booster.predict(held_out))
    # The second is the file as Windows saves it.
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        np.testing.assert_allclose(predict(shell, tmp_path, saved, held_out), expected, atol=1e-9)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_scores_our_models_and_is_no_better(shell: Path, tmp_path: Path, objective: str) -> None:
    frame, held_out = features(2), features(3)
    y, truth = labels(frame, objective, 2), labels(held_out, objective, 3)
    model = train(shell, tmp_path, frame, y, **OBJECTIVES[objective])
    ours = predict(shell, tmp_path, model, held_out)
    read_back = np.asarray(lightgbm.Booster(model_str=model).predict(held_out))
    np.testing.assert_allclose(ours, read_back, atol=1e-9)
    theirs = np.asarray(fit_lightgbm(frame, y, **OBJECTIVES[objective]).predict(held_out))
    assert loss(objective, ours, truth) <= 1.01 * loss(objective, theirs, truth)


@pytest.mark.parametrize("objective", ["regression", "binary"])
def test_heavy_tails_and_rare_classes(shell: Path, tmp_path: Path, objective: str) -> None:
    def target(frame: pd.DataFrame, seed: int) -> Values:
        rng = np.random.default_rng([seed, 2])
        if objective == "regression":
            return np.exp(signal(frame) / 2) * rng.pareto(1.5, len(frame))
        noisy = signal(frame) + rng.normal(size=len(frame))
        return np.asarray(noisy > np.quantile(noisy, 0.999), np.float64)

    frame, held_out = features(4, 200_000), features(5, 100_000)
    y, truth = target(frame, 4), target(held_out, 5)
    options = {"objective": objective, "num_iterations": 40, "lambda_l2": 1}
    ours = predict(shell, tmp_path, train(shell, tmp_path, frame, y, **options), held_out)
    theirs = np.asarray(fit_lightgbm(frame, y, **options).predict(held_out))
    assert loss(objective, ours, truth) <= 1.02 * loss(objective, theirs, truth)
