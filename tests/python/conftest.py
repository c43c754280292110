"""Tests of the Python package, and of the shell where they need Python's libraries."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from datafusion_cuda import SessionContext


@pytest.fixture
def shell(pytestconfig: pytest.Config) -> Path:
    target = pytestconfig.rootpath / os.environ.get("CARGO_TARGET_DIR", "target")
    path = target / "release/datafusion-cuda"
    assert path.is_file(), "run cargo build --release first"
    return path


@pytest.fixture
def ctx() -> SessionContext:
    return SessionContext({"datafusion.execution.target_partitions": 4})


@pytest.fixture(params=["cpu", "gpu"])
def on_device(request: pytest.FixtureRequest, ctx: SessionContext) -> Iterator[SessionContext]:
    """A context on each device in turn. On the GPU the test must launch a kernel."""
    before = ctx.status()
    if request.param == "gpu" and before["available"] != "true":
        pytest.skip("no GPU")
    ctx.sql(f"SET cuda.device = '{request.param}'")
    yield ctx
    assert (ctx.status()["launches"] != before["launches"]) == (request.param == "gpu")
