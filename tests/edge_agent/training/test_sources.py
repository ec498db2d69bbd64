import numpy as np
import pytest
import torch

from edge_agent.learning import Stock
from edge_agent.training import sources
from edge_agent.worker import recipes
from tests.support import Bench, blobs, recipe_of, rows


def sources_of(home):
    learner = recipes.learner_of(home)
    stocks = [Stock.of(home.paths.records, block) for block in rows(home, "blocks")]
    return [sources.Source(stock, learner.fit(stock)) for stock in stocks]


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f4"])
def test_mapped_or_not_a_block_gives_the_records_that_were_added(tmp_path, dtype):
    loss = "def loss(output, target): return (output - target).square().sum(1)"
    bench = Bench(tmp_path, recipe_of("nn.Linear(7, 3)", loss))
    home, generator = bench.agent(), np.random.default_rng(0)
    x, y = generator.integers(99, size=(80, 7)).astype(dtype), generator.random((80, 3), "f4")
    bench.add(home, x, y)
    (source,), positions = sources_of(home), np.array([0, 3, 4, 79])
    for mapped in (False, True):
        assert (source.mapped is not None) == mapped
        ((inputs, targets),) = source.batches(positions)
        assert torch.equal(inputs.cpu(), torch.tensor(x[positions]).float())
        assert torch.equal(targets.cpu(), torch.tensor(y[positions]))
        sources.map_small([source])


def test_only_as_many_blocks_are_mapped_as_fit_the_allowance(bench, monkeypatch):
    home = bench.agent(records=100)
    bench.add(home, *blobs(100, seed=7))
    monkeypatch.setattr(sources, "_MAPPED_BYTES", 6000)
    sources.map_small(both := sources_of(home))
    assert [each.mapped is not None for each in both] == [True, False]


def test_a_mapped_block_gives_nothing_once_it_is_removed(bench):
    (source,) = sources_of(bench.agent(records=100))
    sources.map_small([source])
    source.stock.path.unlink()
    assert list(source.batches(np.arange(100))) == []


def test_a_file_cut_short_is_an_error_and_never_stray_memory(bench):
    (source,) = sources_of(bench.agent(records=100))
    source.stock.path.write_bytes(source.stock.path.read_bytes()[:1000])
    with pytest.raises(OSError, match="cut short"):
        list(source.batches(np.arange(100)))
    with pytest.raises(OSError, match="cut short"):
        sources.map_small([source])
