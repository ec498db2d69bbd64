import pytest

from edge_agent.errors import BadInput
from edge_agent.hub import enrol
from edge_agent.node import enrolment
from tests.support import rows
from transport.identity import Identity


def test_a_name_has_one_owner_until_it_is_renamed_or_revoked(bench, tmp_path):
    one, two, three = (Identity.generate() for _ in range(3))

    def ask(*requests):
        paths = [tmp_path / f"{number}.request" for number in range(len(requests))]
        for path, request in zip(paths, requests, strict=True):
            path.write_bytes(enrolment.make_request(*request))
        enrol.enrol(bench.hub, paths, tmp_path)
        return sorted(peer.name for peer in rows(bench.hub, "peers", revoked=False))

    with pytest.raises(BadInput, match="other keys"):
        ask((one, "truck"), (two, "Truck"))
    assert ask((one, "truck")) == ask((one, "truck")) == ["truck"]
    with pytest.raises(BadInput, match="other keys"):
        ask((two, "TRUCK"))
    assert ask((one, "boat"), (two, "truck")) == ["boat", "truck"]
    enrol.revoke(bench.hub, "boat")
    with pytest.raises(BadInput, match="were revoked"):
        ask((one, "ship"))
    assert ask((three, "boat")) == ["boat", "truck"]
