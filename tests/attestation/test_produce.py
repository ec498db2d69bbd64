import time

from edge_agent import attestation
from tests.attestation.forge import SnpChip, Tsm


def test_evidence_passes(tmp_path):
    chip = SnpChip()
    with Tsm(tmp_path / "tsm", chip) as tsm:
        for keys in (b"first", b"second"):
            evidence = attestation.produce(keys, tmp_path / "collateral", tsm.root)
            attested = attestation.check(evidence, keys, chip.demands(), time.time())
            assert (attested.platform, attested.measurement) == ("sev-snp", chip.measurement)
