import math

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from edge_agent.codec import planes, uplink
from edge_agent.codec.lattice import Point, choose_steps, delta
from edge_agent.codec.layout import Entry, Layout
from edge_agent.errors import BadInput

NOISE = np.random.default_rng(0).normal(size=(30, 50_000)).astype("f4")
LAYOUT = Layout((Entry("w", (49_990,), "float32", True), Entry("b", (10,), "float32", True)), b"")


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([1, 40, planes.LARGEST]).flatmap(
        lambda most: arrays(np.int32, st.integers(0, 300), elements=st.integers(-most, most))
    )
)
def test_any_integers_come_back(values):
    assert np.array_equal(planes.unpack(planes.pack(values), len(values)), values)


def test_values_come_back_across_chunks():
    values = np.rint(np.tile(NOISE[0], 45) * 3).astype(np.int32)
    assert np.array_equal(planes.unpack(planes.pack(values), len(values)), values)


@pytest.mark.parametrize(
    ("spread", "most"), [(0.2, 1.08), (0.25, 1.08), (0.35, 1.06), (1, 1.06), (4, 1.06), (30, 1.06)]
)
def test_size_is_near_the_entropy(spread, most):
    values = np.rint(NOISE[0] * spread).astype(np.int32)
    shares = np.unique(values, return_counts=True)[1] / len(values)
    assert 8 * len(planes.pack(values)) < most * len(values) * -(shares * np.log2(shares)).sum()


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=4), st.sampled_from([0.22, 2]))
def test_damaged_data_is_refused_or_has_the_right_shape(place, junk, spread):
    packed = planes.pack(np.rint(NOISE[0, :2000] * spread).astype(np.int32))
    place %= len(packed)
    try:
        assert planes.unpack(packed[:place] + junk + packed[place + 1 :], 2000).shape == (2000,)
    except BadInput as refusal:
        assert "2,000 values" in str(refusal)  # noqa: PT017


@pytest.mark.parametrize("count", [1000, 60_000])
def test_data_for_another_size_of_model_is_refused(count):
    with pytest.raises(BadInput):
        planes.unpack(planes.pack(np.rint(NOISE[0]).astype(np.int32)), count)


def test_a_compression_bomb_is_refused():
    magicless = zstandard.ZstdCompressionParameters.from_level(1, format=1)
    bomb = zstandard.ZstdCompressor(compression_params=magicless).compress(bytes(50_000_000))
    with pytest.raises(BadInput, match="too long"):
        planes.unpack(bomb, 1000)


def test_error_feedback_loses_nothing_over_many_updates():
    residual, sent = np.zeros(50_000, "f4"), np.zeros(50_000)
    for change in NOISE:
        quantised = uplink.quantise(change + residual, 1.0, 3.0, math.inf)
        sent += uplink.restore(quantised.step, quantised.payload, 50_000)
        residual = quantised.residual
    assert abs(sent - NOISE.sum(0)).max() <= 3 - 0.58 + 1e-4
    assert 8 * len(quantised.payload) / 50_000 < 0.7


def test_early_updates_are_not_empty_and_late_ones_are_small():
    residual, sizes, kept = np.zeros(50_000, "f4"), [], []
    for carried, change in enumerate(NOISE):
        multiple = uplink.step_multiple(5.0, 26_000, carried)
        quantised = uplink.quantise(change + residual, 1.0, multiple, math.inf)
        residual = quantised.residual
        sizes.append(8 * len(quantised.payload) / 50_000)
        kept.append(uplink.restore(quantised.step, quantised.payload, 50_000).std())
    assert min(kept) > 0.5
    assert max(sizes) == sizes[0]
    assert max(sizes[10:]) < 0.33


@pytest.mark.parametrize(("parameters", "multiple"), [(512, 0.5), (26_000, 4), (10**7, 3)])
def test_very_small_and_large_models_are_rounded_more_finely(parameters, multiple):
    assert uplink.step_multiple(4.0, parameters, carried=20) == multiple


def test_a_published_value_moves_only_past_the_threshold():
    point = Point.nearest(LAYOUT, (1.0, 1.0), np.zeros(50_000, "f4"))
    wanted = np.resize(np.float32([0.6, -0.6, 0.8, -0.8, 2.6]), 50_000)
    moved = point.towards(wanted, 0.7)
    assert moved.integers[:5].tolist() == [0, 0, 1, -1, 2]
    assert moved.towards(wanted / 2, 0.7).integers[:5].tolist() == [0, 0, 1, -1, 1]


def test_an_update_coarsens_to_fit_its_window_but_not_in_vain():
    usual = uplink.quantise(NOISE[0], 1.0, 3.0, math.inf)
    fitted = uplink.quantise(NOISE[0], 1.0, 3.0, len(usual.payload) / 2)
    assert len(fitted.payload) <= len(usual.payload) / 2
    assert uplink.quantise(NOISE[0], 1.0, 3.0, 5).step == usual.step


def test_an_update_of_zeros_survives():
    quantised = uplink.quantise(np.zeros(100, "f4"), 1.0, 3.0, math.inf)
    assert not uplink.restore(quantised.step, quantised.payload, 100).any()


def test_one_delta_spans_many_versions_exactly():
    steps = choose_steps(LAYOUT, NOISE[0], 0.05)
    first = Point.from_snapshot(LAYOUT, Point.nearest(LAYOUT, steps, NOISE[0]).snapshot())
    last = Point.nearest(LAYOUT, steps, NOISE[0] + 0.02 * NOISE[1:11].sum(0))
    caught_up = first.moved_by(delta([first.integers], [last.integers]))
    assert caught_up.digest() == last.digest() != first.digest()
    assert caught_up.weights().tobytes() == last.weights().tobytes()


def test_steps_neither_vanish_for_zeros_nor_erase_small_weights():
    assert min(choose_steps(LAYOUT, np.zeros(50_000, "f4"), 0.05)) > 0
    small = NOISE[0] * 0.01
    kept = Point.nearest(LAYOUT, choose_steps(LAYOUT, small, 0.05), small).weights()
    assert np.corrcoef(kept, small)[0, 1] > 0.85
