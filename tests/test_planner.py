"""The planner's command line, against published results and an exact solver."""

import json
import shutil

import graphs
import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cargo"), reason="the example needs cargo")


@pytest.mark.parametrize("name", [pytest.param("RL1", marks=pytest.mark.slow), "RL2", "CM1", "CM2"])
def test_published_graphs_are_matched(name):
    path = graphs.DEFAULT_GRAPHS / f"{name}.json"
    if not path.exists():
        pytest.skip("the published graphs are not part of this repository")
    ops = json.loads(path.read_text())["ops"]
    for share, published in zip((0.9, 0.8), graphs.PUBLISHED[name], strict=True):
        extra, _ = graphs.plan(ops, graphs.limit_at(ops, share))
        # The published figures have one decimal.
        assert round(extra, 1) <= published


@pytest.mark.slow
def test_small_random_graphs_are_solved_almost_exactly():
    pytest.importorskip("ortools")
    gaps = graphs.gaps_to_optimum(range(12))
    assert len(gaps) > 4
    assert min(gaps) > -1e-9
    assert sum(gaps) / len(gaps) < 0.5


def test_a_long_chain_fits_a_tenth_of_its_peak():
    chain = graphs.training_chain(20_000)
    assert graphs.plan(chain, graphs.limit_at(chain, 0.1))[0] < 29
