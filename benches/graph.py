"""Neighbour graphs and near duplicates, from the table to the collected edges."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pyarrow as pa

from harness import Bench, Job, Options, require
from neighbors import ROWS, Data, vectors
from workloads import Array

K = 32
CHECKED_ROWS = 256


@cache
def truth(data: Data) -> tuple[Array, Array]:
    """A sample of rows, and the distances of their K nearest others."""
    base = vectors(data)[0]
    sample = np.random.default_rng(data.seed).permutation(len(base))[:CHECKED_ROWS]
    # Only long rows are ranked well enough in single precision to leave out those that are far.
    rows = base if base.shape[1] > 4 else base.astype(np.float64)
    rough = np.einsum("ij,ij->i", rows, rows) - (2 * rows[sample]) @ rows.T
    distances = []
    for source, scores in zip(sample, rough, strict=True):
        near = np.flatnonzero(scores <= np.partition(scores[::8], 2 * K)[2 * K])
        others = base[near[near != source]].astype(np.float64)
        distances.append(np.sort(np.linalg.norm(others - base[source], axis=1))[:K])
    return sample, np.array(distances)


def check_graph(data: Data, wanted: float, answer: pa.Table, _: Bench) -> str:
    base = vectors(data)[0]
    src, dst, distance = (answer[name].to_numpy() for name in ("src", "dst", "distance"))
    require((np.bincount(src, minlength=len(base)) == K).all(), f"a row lacks {K} neighbours")
    require((src != dst).all(), "a row is its own neighbour")
    sample, nearest = truth(data)
    edges = np.flatnonzero(np.isin(src, sample, kind="table"))
    hits = 0
    for source, expected in zip(sample, nearest, strict=True):
        own = edges[src[edges] == source]
        real = np.linalg.norm(base[dst[own]].astype(np.float64) - base[source], axis=1)
        require(len(set(dst[own])) == K, "a neighbour is repeated")
        require(np.allclose(distance[own], real, rtol=1e-12, atol=0), "wrong distances")
        hits += int((real <= expected[-1] * (1 + 1e-12)).sum())
    recall = hits / nearest.size
    require(recall >= (1 if wanted == 1 else wanted - 0.01), f"the recall is {recall:.3f}")
    return "exact" if wanted == 1 else f"recall {recall:.3f}"


def check_duplicates(data: Data, radius: float, answer: pa.Table, _: Bench) -> str:
    sizes = answer.sort_by("id")["cluster_size"].to_numpy()
    sample, nearest = truth(data)
    alone = nearest[:, 0] > radius
    require(np.array_equal(sizes[sample] == 1, alone), "the wrong rows are alone")
    return f"{(sizes > 1).mean():.0%} of rows in clusters"


def jobs(options: Options) -> Iterator[Job]:
    def graph(
        name: str, data: Data, target: str, recall: float = 1, algorithm: str = "auto"
    ) -> Job:
        options = f"k => {K}, recall => {recall}, algorithm => '{algorithm}'"
        sql = f"SELECT * FROM knn_graph(knn_{data.name}, v, id, {options})"
        check = partial(check_graph, data, recall)
        return Job(f"{name}-{data.name}", data.tables()[:1], sql, check, target)

    def duplicates(data: Data, radius: float) -> Job:
        sql = f"SELECT * FROM near_duplicates(knn_{data.name}, v, id, radius => {radius})"
        check = partial(check_duplicates, data, radius)
        return Job(f"duplicates-{data.name}", data.tables()[:1], sql, check)

    d128, d768, geo = (
        Data(name, options.rows or ROWS, options.seed) for name in ("d128", "d768", "geo")
    )
    yield graph("N4", d128, "gpu 350", 0.95)
    yield graph("ivf", d128, "", 0.95, "ivf")
    yield graph("N4a", d128, "gpu 1200", 0.95, "nn_descent")
    yield graph("N5", d128, "gpu 900")
    yield duplicates(d128, 4.0)
    yield graph("N4", d768, "gpu 900", 0.95)
    yield graph("ivf", d768, "", 0.95, "ivf")
    yield graph("N4a", d768, "gpu 2000", 0.95, "nn_descent")
    yield graph("N5", d768, "gpu 3000")
    yield graph("N6", geo, "gpu 150")
    yield duplicates(geo, 0.0005)
