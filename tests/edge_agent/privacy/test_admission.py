import numpy as np
import pytest

from edge_agent.privacy import admission
from edge_agent.tiers import Tier
from tests.support import Bench, blobs, rows


@pytest.mark.parametrize("at_once", [1, 7, 1000])
def test_known_records_are_found_wherever_a_long_file_has_them(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(admission, "LOCATED_AT_ONCE", at_once)
    bench, (x, y) = Bench(tmp_path), blobs(60)
    home = bench.agent()
    bench.add(home, x[:20], y[:20], Tier.SECRET)
    bench.add(home, x[20:40], y[20:40], Tier.UNCLASSIFIED)
    offered = np.random.default_rng(0).permutation(np.r_[0:25, 40:60, 50:60])
    report = bench.add(home, x[offered], y[offered], Tier.SECRET)
    assert (report["added"], report["tightened"], report["duplicates"]) == (25, 5, 30)
    assert rows(home, "blocks", id=2)[0].vacated == [0, 1, 2, 3, 4]
