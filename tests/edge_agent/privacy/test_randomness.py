import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from edge_agent.privacy.randomness import Randomness

KEY = bytes(range(32))


def test_a_key_repeats_its_stream_and_no_key_never_does():
    assert torch.equal(Randomness(KEY).normal(100), Randomness(KEY).normal(100))
    assert not torch.equal(Randomness().normal(100), Randomness().normal(100))


def test_one_generator_never_repeats_itself():
    randomness = Randomness(KEY)
    assert not np.intersect1d(randomness.normal(100), randomness.normal(100)).size


@pytest.mark.parametrize("key", [b"", bytes(16), bytes(33)])
def test_a_key_of_the_wrong_length_is_refused(key):
    with pytest.raises(ValueError, match="32 bytes"):
        Randomness(key)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 131_073, 300_003])
def test_normal_gives_as_many_float32_values_as_asked(count):
    values = Randomness(KEY).normal(count)
    assert values.shape == (count,)
    assert values.dtype == torch.float32
    assert values.isfinite().all()


def test_normal_is_standard_normal_into_the_tails():
    values = Randomness(KEY).normal(4_000_000).double().numpy()
    assert values.std() == pytest.approx(1, abs=0.002)
    assert stats.kstest(values[:500_000], "norm").pvalue > 0.001
    for limit in (2, 3, 4):
        beyond = int((np.abs(values) > limit).sum())
        assert stats.binomtest(beyond, len(values), 2 * stats.norm.sf(limit)).pvalue > 0.001


def test_values_that_share_a_radius_are_independent():
    first, second = Randomness(KEY).normal(30_000).view(2, -1).numpy()
    assert stats.pearsonr(first, second).pvalue > 0.001
    assert stats.pearsonr(first**2, second**2).pvalue > 0.001


@pytest.mark.parametrize(("word", "radius"), [(0, 9.419), (2**63 - 1, 0.0), (2**63, 0.0)])
def test_the_extreme_random_words_give_finite_noise(monkeypatch, word, radius):
    monkeypatch.setattr(Randomness, "_words", lambda self, n: np.full(n, word, dtype=np.uint64))
    assert float(Randomness().normal(2).norm()) == pytest.approx(radius, abs=0.001)


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_every_subset_is_as_likely_as_independent_choices_make_it(rate):
    randomness, trials = Randomness(KEY), 10_000
    chosen = np.zeros((trials, 12), dtype=bool)
    for row in chosen:
        row[randomness.poisson_sample(12, rate)] = True
    events = [(chosen[:, i], rate) for i in range(12)]
    events += [(chosen[:, i] & chosen[:, i + 1], rate**2) for i in range(11)]
    events += [(chosen.sum(1) == size, stats.binom.pmf(size, 12, rate)) for size in range(13)]
    for happened, chance in events:
        assert stats.binomtest(int(happened.sum()), trials, chance).pvalue > 1e-4


def test_a_sample_of_a_trillion_records_is_small_sorted_and_even():
    chosen = Randomness(KEY).poisson_sample(10**12, 1e-8)
    assert chosen.dtype == np.int64
    assert abs(len(chosen) - 10_000) < 400
    assert (np.diff(chosen) > 0).all()
    assert stats.kstest(chosen / 10**12, "uniform").pvalue > 0.001


def test_the_edges_of_sampling():
    randomness = Randomness(KEY)
    assert randomness.poisson_sample(5, 1.0).tolist() == [0, 1, 2, 3, 4]
    for count, rate in ((5, 0.0), (0, 0.5), (0, 1.0), (5, 1e-300), (5, 1e-15)):
        assert randomness.poisson_sample(count, rate).tolist() == []


@pytest.mark.parametrize(("count", "rate"), [(-1, 0.5), (5, -0.1), (5, 1.1), (5, float("nan"))])
def test_an_impossible_sample_is_refused(count, rate):
    with pytest.raises(ValueError, match="cannot sample"):
        Randomness(KEY).poisson_sample(count, rate)


def test_sampling_does_not_load_torch():
    script = (
        "import sys; from edge_agent.privacy.randomness import Randomness;"
        "Randomness().poisson_sample(9, 0.5); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
