"""Tests that need Python: an outside reader of digests, a terminal, and the benchmarks."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def shell(pytestconfig: pytest.Config) -> Path:
    target = pytestconfig.rootpath / os.environ.get("CARGO_TARGET_DIR", "target")
    path = target / "release/datafusion-cuda"
    assert path.is_file(), "run cargo build --release first"
    return path
