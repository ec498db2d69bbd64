import hashlib
import json
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from edge_agent import attestation
from edge_agent.attestation import VENDOR_ROOTS, Demands, tdx
from edge_agent.attestation.envelope import MAX_BYTES
from tests.attestation import forge
from tests.attestation.forge import TCB, SnpChip
from tests.attestation.forge_tdx import SEPT_VE_DISABLE, TdxChip
from tests.attestation.guests import DAY, KEYS, NOW, check, envelope, flips, refused

GUESTS = {
    "milan": SnpChip,
    "genoa": lambda: SnpChip(product="Genoa"),
    "turin": lambda: SnpChip(product="Turin"),
    "tdx-4": TdxChip,
    "tdx-5": lambda: TdxChip(version=5),
}


@pytest.fixture(params=GUESTS)
def chip(request):
    return GUESTS[request.param]()


def test_evidence_passes_until_it_is_too_old(chip):
    attested = check(chip, now=NOW + DAY - 1, max_age_s=DAY)
    assert attested.platform == ("tdx" if isinstance(chip, TdxChip) else "sev-snp")
    assert attested.measurement == chip.measurement
    assert (attested.made_at, attested.valid_until) == (NOW, NOW + DAY)
    with refused("too old"):
        check(chip, now=NOW + DAY, max_age_s=DAY)


def test_a_slow_clock_is_tolerated_only_so_far(chip):
    assert check(chip, now=NOW - DAY).made_at == NOW
    with refused("in the future"):
        check(chip, now=NOW - DAY - 1)


def test_evidence_vouches_for_one_binding_at_one_time(chip):
    for binding in (b"", KEYS + b"\0", KEYS[:-1], KEYS.upper()):
        with refused("bound to other keys"):
            check(chip, binding=binding)
    with refused("its date was changed"):
        check(chip, replace(envelope(chip, NOW - 90 * DAY), made_at=NOW))


def test_other_code_and_other_roots_are_refused(chip):
    with refused(f"{chip.measurement} is not an approved"):
        check(chip, measurements=["0" * 96])
    with refused(f"not trusted, with SHA-256 {chip.root}"):
        attestation.check(envelope(chip).pack(), KEYS, Demands([chip.measurement]), NOW)


def test_naming_a_trusted_root_does_not_make_it_the_issuer(chip):
    trusted = TdxChip() if isinstance(chip, TdxChip) else SnpChip(vendor="another")
    sent = envelope(chip)
    borrowed = (*sent.collateral[:-1], envelope(trusted).collateral[-1])
    with refused("ASK certificate is not signed|does not verify"):
        check(chip, replace(sent, collateral=borrowed), roots=[trusted.root])


def test_each_part_of_the_tcb_has_its_minimum(chip):
    tcb = check(chip).tcb
    if isinstance(chip, SnpChip):
        assert tcb == {part: TCB[part] for part in TCB if part != "fmc" or chip.product == "Turin"}
    else:
        assert tcb == {"tdx_module": 5, "tdx_evaluation": 17}
    assert check(chip, min_tcb=tcb).tcb == tcb
    for part, version in tcb.items():
        with refused(f"{part} is at {version}, below the minimum of {version + 1}"):
            check(chip, min_tcb={part: version + 1})


def test_parts_that_are_cut_padded_missing_or_misnamed_are_refused(chip):
    sent = envelope(chip)
    other = "tdx" if sent.platform == "sev-snp" else "sev-snp"
    changes = [{"report": sent.report[:size]} for size in range(0, len(sent.report), 37)]
    changes += [{"report": sent.report + b"\0"}, {"platform": other}]
    changes += [{"collateral": one} for one in ((), sent.collateral[1:], sent.collateral * 2)]
    for change in changes:
        with refused():
            check(chip, replace(sent, **change))


def test_evidence_that_is_cut_padded_or_altered_is_refused(chip):
    evidence = envelope(chip).pack()
    places = [*range(0, len(evidence), 13), *range(len(evidence) - 4, len(evidence))]

    def is_unchanged(flipped):
        """A flip may hit padding, or point zlib at another copy of the same bytes."""
        with suppress(zlib.error):
            return (flipped[0], zlib.decompress(flipped[1:])) == (1, zlib.decompress(evidence[1:]))

    altered = filterfalse(is_unchanged, flips(evidence, places))
    for broken in (*altered, *(evidence[:at] for at in places), evidence + b"\0"):
        with refused():
            check(chip, broken)


def test_a_frame_that_lies_about_its_parts_is_refused():
    chip = SnpChip()
    body = zlib.decompress(envelope(chip).pack()[1:])
    for broken in (b"", body[:-1], body + b"\0", b"\x02" + body[1:], body[:5] + b"\xff" * 9):
        with refused("damaged"):
            check(chip, b"\x01" + zlib.compress(broken))


def test_oversized_evidence_is_refused():
    for evidence in (b"\x01" * (MAX_BYTES + 1), b"\x01" + zlib.compress(bytes(20_000_000))):
        with refused("larger than"):
            check(SnpChip(), evidence)


@pytest.mark.parametrize(
    ("guest", "why"),
    [
        ({"policy": forge.DEBUG_POLICY}, "debugging is on"),
        ({"policy": 0x30000 | 1 << 18}, "migration agent"),
        ({"policy": 0x30000 | 1 << 21}, "CXL"),
        ({"policy": 0x30000 | 1 << 40}, "bits that this version does not know"),
        ({"overwrite": {0x00: b"\x01"}}, "version 1"),
        ({"overwrite": {0x00: b"\x06"}}, "version 6"),
        ({"overwrite": {0x30: b"\xff" * 4}}, "VMPL 4294967295"),
        ({"overwrite": {0x34: b"\x02"}}, "ECDSA"),
        ({"overwrite": {0x48: b"\x04"}}, "VLEK"),
        ({"overwrite": {0x1A0: b"\x01" * 64}}, "another chip"),
        ({"overwrite": {0x1A8: b"\x01"}, "product": "Turin"}, "another chip"),
        ({"product": "Venice"}, "not for a Milan"),
        ({"valid": (0, NOW)}, "VCEK certificate expired"),
        ({"valid": (NOW + 1, 2 * NOW)}, "VCEK certificate is not valid until"),
    ],
)
def test_a_well_signed_snp_report_may_still_be_refused(guest, why):
    with refused(why):
        check(SnpChip(**guest))


@pytest.mark.parametrize(
    "guest",
    [{"policy": 0x3D3_0137}, {"overwrite": {0x1A0: bytes(64)}}, {"overwrite": {0x48: b"\x01"}}],
    ids=["stricter policy", "blank chip id", "author key"],
)
def test_harmless_choices_pass(guest):
    assert check(SnpChip(**guest)).platform == "sev-snp"


@pytest.mark.parametrize("product", ["Milan-B0", "Turin"])
def test_a_key_from_old_firmware_cannot_claim_new_firmware(product):
    chip = SnpChip(product=product)
    for part in check(chip).tcb:
        chip.overwrite = {0x180: chip.tcb_version(**{part: 255})}
        with refused(f"another {part} version"):
            check(chip)


def test_a_guest_launched_on_old_firmware_is_as_old_as_that():
    chip = SnpChip()
    chip.overwrite = {0x1F0: chip.tcb_version(snp=8)}
    with refused("snp is at 8"):
        check(chip, min_tcb={"snp": 24})


def test_a_less_privileged_level_must_be_allowed():
    chip = SnpChip()
    assert check(chip, envelope(chip, vmpl=2), max_vmpl=2).measurement == chip.measurement
    with refused("VMPL 1"):
        check(chip, envelope(chip, vmpl=1))


def test_only_an_authority_may_sign_a_vcek():
    chip, (key, _, _) = SnpChip(), forge.authority("ours")
    plain = forge.certify("ASK", key, "ASK", key, []).public_bytes(Encoding.DER)
    chip.chain = (chip.chain[0], plain, plain)
    with refused("is not signed by its issuer"):
        check(chip, roots=[hashlib.sha256(plain).hexdigest()])


def test_evidence_lasts_no_longer_than_its_collateral():
    assert check(SnpChip(valid=(0, NOW + 5))).valid_until == NOW + 5
    chip = TdxChip()
    sent = envelope(chip, valid=(0, NOW + 5))
    assert check(chip, sent).valid_until == NOW + 5
    for late in (5, 6):
        with refused("(?i)expired"):
            check(chip, sent, now=NOW + late)


@pytest.mark.parametrize(
    ("guest", "why"),
    [
        ({"attributes": SEPT_VE_DISABLE | 1}, "Debug"),
        ({"attributes": SEPT_VE_DISABLE | 1 << 4}, "profiling"),
        ({"attributes": SEPT_VE_DISABLE | 1 << 29}, "migration"),
        ({"attributes": 0}, "SEPT_VE_DISABLE"),
        ({"version": 5, "service_td": b"\x01" * 48}, "service TD"),
    ],
)
def test_a_tdx_guest_open_to_its_host_is_refused(guest, why):
    with refused(why):
        check(TdxChip(**guest))


@pytest.mark.parametrize("register", range(5))
def test_every_tdx_register_counts(register):
    approved = TdxChip()
    registers = list(approved.registers)
    registers[register] = bytes(48)
    with refused("not an approved"):
        check(TdxChip(registers=registers), measurements=[approved.measurement])


def test_intels_rating_must_be_allowed():
    chip = TdxChip()
    sent = envelope(chip, status="SWHardeningNeeded")
    assert check(chip, sent, tdx_statuses=["swhardeningneeded"]).platform == "tdx"
    with refused("rates the platform's TCB SWHardeningNeeded"):
        check(chip, sent)
    with refused("Revoked"):
        check(chip, envelope(chip, status="Revoked"))


@pytest.mark.parametrize("name", ["pck", "platform", "signing"])
def test_a_revoked_certificate_is_refused_even_if_its_list_is_withheld(name):
    chip = TdxChip()
    fields = json.loads(chip.collateral(revoked=[name]))
    lists = (fields["root_ca_crl"], fields["pck_crl"], "")
    for fields["root_ca_crl"] in lists:
        for fields["pck_crl"] in lists:
            sent = replace(envelope(chip), collateral=tdx.read_collateral(json.dumps(fields)))
            with refused("does not verify"):
                check(chip, sent)


def test_digests_are_read_as_tools_print_them():
    digest = bytes(range(200, 248))
    spellings = [digest.hex().upper(), f"0X{digest.hex()}\r\n", digest.hex(":"), digest.hex(" ", 4)]
    demands = Demands(spellings, {"SNP": 8}, roots=[" Genoa", "AB" * 32])
    assert demands == Demands([digest.hex()], {"snp": 8}, roots=[VENDOR_ROOTS["genoa"], "ab" * 32])
    assert demands.measurements == {digest.hex()}


@pytest.mark.parametrize(
    ("demands", "why"),
    [
        ({"measurements": []}, "measurements is empty"),
        ({"measurements": ["5a" * 32]}, "96 hex digits"),
        ({"measurements": ["zz" * 48]}, "96 hex digits"),
        ({"roots": []}, "roots is empty"),
        ({"roots": ["rome"]}, "64 hex digits"),
        ({"min_tcb": {"ucode": 1}}, "not one of.*microcode"),
        ({"min_tcb": {"snp": "8"}}, "whole number"),
        ({"max_age_s": float("nan")}, "maximum age"),
        ({"max_vmpl": 4}, "VMPL"),
        ({"tdx_statuses": ["Revoked"]}, "not one of"),
    ],
)
def test_mistaken_demands_are_refused(demands, why):
    with refused(why):
        Demands(**{"measurements": ["5a" * 48], **demands})
