import errno
import ssl
import subprocess
import sys
import time
from pathlib import Path

import dcap_qvl
import pytest

from edge_agent import attestation
from edge_agent.attestation.envelope import Envelope
from edge_agent.errors import Failure
from tests.attestation.forge import SnpChip, Tsm
from tests.attestation.forge_tdx import FMSPC, TdxChip
from tests.attestation.guests import DAY, KEYS, NOW, check, refused

SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "padded": lambda text: f"\n  {text}\n\n\x1a".encode(),
}


@pytest.fixture
def produce(tmp_path):
    """Evidence from a chip, with these files in the operator's folder."""

    def run(chip, files=None):
        for name, data in (files or {}).items():
            (tmp_path / name).write_bytes(data)
        with Tsm(tmp_path / "tsm", chip) as tsm:
            return attestation.produce(KEYS, tmp_path, tsm.root, NOW)

    return run


def test_another_process_gets_fresh_evidence_each_time(tmp_path):
    script = (
        "import sys, pathlib; from edge_agent.attestation import produce\n"
        "for keys in b'old', b'new': print(produce(keys, *map(pathlib.Path, sys.argv[1:])).hex())"
    )
    chip = SnpChip()
    with Tsm(tmp_path / "tsm", chip) as tsm:
        command = [sys.executable, "-c", script, tmp_path / "absent", tsm.root]
        printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    for keys, line in zip((b"old", b"new"), printed.split(), strict=True):
        assert check(chip, bytes.fromhex(line), time.time(), keys).measurement == chip.measurement
        assert attestation.describe(bytes.fromhex(line)) == ("sev-snp", chip.measurement)


def test_the_report_is_asked_for_at_the_guests_own_level(produce):
    chip = SnpChip(privlevel_floor=2)
    evidence = produce(chip)
    assert check(chip, evidence, max_vmpl=2).made_at == NOW
    with refused("VMPL 2"):
        check(chip, evidence)


def test_another_writer_is_noticed(tmp_path):
    chip = SnpChip()
    with Tsm(tmp_path / "tsm", chip) as tsm:
        tsm.conflicts = 2
        assert check(chip, attestation.produce(KEYS, tmp_path, tsm.root, NOW)).made_at == NOW
        assert tsm.reports == 3
        tsm.conflicts = 3
        with pytest.raises(Failure, match="another process"):
            attestation.produce(KEYS, tmp_path, tsm.root)


def test_a_machine_that_cannot_attest_says_why(tmp_path, produce):
    with pytest.raises(Failure, match="needs an SEV-SNP or TDX guest"):
        attestation.produce(KEYS, tmp_path, tmp_path / "absent")
    with pytest.raises(Failure, match=r"no report at .*edge-agent/provider"):
        attestation.produce(KEYS, tmp_path, tmp_path)
    assert (tmp_path / "edge-agent").is_dir()
    with pytest.raises(Failure, match="answers another request"):
        produce(SnpChip(overwrite={0x50: bytes(64)}))
    chip = SnpChip()
    chip.provider = "arm_cca_guest"
    with pytest.raises(Failure, match="arm_cca_guest"):
        produce(chip)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_hub_without_privileges_is_told_what_to_do(tmp_path, monkeypatch, number):
    def forbidden(*_, **__):
        raise OSError(number, "refused")

    monkeypatch.setattr(Path, "mkdir", forbidden)
    with pytest.raises(Failure, match="as root, make that folder"):
        attestation.produce(KEYS, tmp_path, tmp_path)


def test_each_missing_certificate_is_named(produce):
    chip = SnpChip(host_gives_certificates=False)
    files = {"other.der": SnpChip().chain[0], "notes.txt": b"\xff\xfe\x00", "empty": b""}
    missing = (f"VCEK certificate for chip {chip.chip_id.hex()}", "the ASK", "the ARK")
    for index, why in enumerate(missing):
        with refused(why):
            produce(chip, files)
        files[f"{index}.crt"] = chip.chain[index]
    assert Envelope.unpack(produce(chip, files)).collateral == chip.chain


@pytest.mark.parametrize("saved", SAVED_AS)
def test_pem_is_read_however_it_was_saved(produce, saved):
    chip = SnpChip(host_gives_certificates=False)
    text = "subject=CN=é\n".join(map(ssl.DER_cert_to_PEM_cert, reversed(chip.chain)))
    evidence = produce(chip, {"cert_chain": SAVED_AS[saved](text)})
    assert Envelope.unpack(evidence).collateral == chip.chain


def test_the_folder_makes_up_for_a_stale_or_damaged_table(produce):
    chip = SnpChip(valid=(0, NOW - DAY))
    with refused("VCEK certificate expired"):
        produce(chip)
    renewed = (chip.vcek((0, NOW + DAY)), *chip.chain[1:])
    assert check(chip, produce(chip, {"vcek": renewed[0]})).valid_until == NOW + DAY
    chip.auxblob = lambda: b"\xff" * 100
    evidence = produce(chip, {"ask": renewed[1], "ark": renewed[2]})
    assert Envelope.unpack(evidence).collateral == renewed


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("version", [4, 5])
def test_intels_collateral_is_read_however_it_was_saved(produce, saved, version):
    chip = TdxChip(version=version)
    evidence = produce(chip, {"collateral.txt": SAVED_AS[saved](chip.collateral())})
    assert check(chip, evidence).measurement == chip.measurement


def test_the_longest_lasting_collateral_is_sent(produce):
    chip = TdxChip()
    texts = {f"{days}.json": chip.collateral((0, NOW + days * DAY)) for days in (-1, 2, 20, 3)}
    texts["other.json"] = TdxChip().collateral()
    saved = {
        name: dcap_qvl.QuoteCollateralV3.from_json(text).to_json().encode()
        for name, text in texts.items()
    }
    assert check(chip, produce(chip, saved)).valid_until == NOW + 20 * DAY


def test_missing_or_unusable_collateral_is_explained(produce):
    chip = TdxChip()
    with refused(f"FMSPC {FMSPC}.*get it from Intel"):
        produce(chip)
    for text, why in [
        (chip.collateral((0, NOW - 1)), "(?i:expired)"),
        (chip.collateral()[:-9], "damaged"),
        (chip.collateral().replace('"pck_crl"', '"crl"'), "'pck_crl' is missing"),
        ('{"pck_crl_issuer_chain": 1}', "damaged"),
        ("[" * 100_000, "damaged"),
        ("", "damaged"),
    ]:
        with refused(f"with intel.json, .*{why}"):
            produce(chip, {"intel.json": text.encode()})
