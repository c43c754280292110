"""Runs the SQL and the Python of the README and the docs, in order, on small tables."""

import re
from pathlib import Path

import numpy as np
import pytest

from datafusion_cuda import SessionContext

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ROWS = 200


def blocks(page: Path, language: str) -> list[str]:
    """A block that opens with a function's name gives its syntax, and is left out."""
    pattern = rf"^```{language}\n(?!\w+\()(.*?)^```"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def having(language: str) -> pytest.MarkDecorator:
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def tables(ctx: SessionContext, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> SessionContext:
    """The tables and files that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    random, ids = np.random.default_rng(0), np.arange(ROWS)
    labels, numbers = random.choice(["en", "de"], ROWS), random.random(ROWS)
    vectors = random.random((ROWS, 3), np.float32)
    texts = {"id": ids, "title": labels, "lang": labels, "zip": ids % 5}
    texts |= {"embedding": vectors, "v": vectors}
    flights = {"late": numbers > 0.5, "km": numbers, "carrier": labels, "passengers": ids}
    requests = {"service": labels, "hour": ids % 24, "latency": numbers, "hits": ids}
    for names, columns in [
        (["docs", "new_docs", "questions", "topics", "a", "b"], texts),
        (["flights", "upcoming"], flights),
        (["requests"], requests),
        (["trades"], {"price": numbers, "quantity": ids}),
    ]:
        for name in names:
            ctx.from_pydict(columns, name).write_parquet(f"{name}.parquet")
    model = "gbdt_train(late, {km: km}, {objective: 'binary'})"
    ctx.sql(f"CREATE TABLE m AS SELECT {model} AS model FROM flights")
    return ctx


@having("sql")
def test_sql(tables: SessionContext, page: Path) -> None:
    query = np.array([0.1, 0.7, 0.2], np.float32)
    for block in blocks(page, "sql"):
        # Examples that stand alone may make the same table.
        for name in re.findall(r"CREATE (?:EXTERNAL )?TABLE (\w+)", block):
            tables.deregister_table(name)
        tables.sql(block, param_values={"1": query, "q": query}).collect()


@having("python")
@pytest.mark.usefixtures("tables")
def test_python(page: Path) -> None:
    exec("\n".join(blocks(page, "python")), {})
