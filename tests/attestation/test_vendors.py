"""Reports that real processors signed. Their report data is not ours, so `appraise` judges them."""

import hashlib
import ssl
from dataclasses import replace

import pytest

from edge_agent import attestation
from edge_agent.attestation import VENDOR_ROOTS, Demands, amd, snp, tdx
from edge_agent.attestation.envelope import Envelope
from edge_agent.attestation.evidence import appraise
from edge_agent.attestation.tsm import Answer
from edge_agent.errors import BadInput
from tests.attestation.guests import flips, refused

THEN = 1750415547


@pytest.fixture
def folder(cases):
    if not (cases / "attestation").is_dir():
        pytest.skip("the reference cases hold no attestation evidence")
    return cases / "attestation"


def from_amd(folder, report):
    return Envelope("sev-snp", THEN, *snp.gather(Answer("", report, b""), folder / "snp", THEN))


@pytest.fixture
def milan(folder):
    return from_amd(folder, bytes.fromhex((folder / "snp/report_milan.hex").read_text()))


@pytest.fixture
def intel(folder):
    quote = (folder / "tdx/tdx_quote").read_bytes()
    return Envelope("tdx", THEN, *tdx.gather(Answer("", quote, b""), folder / "tdx", THEN))


def approving(sent, **others):
    return Demands([attestation.describe(sent.pack())[1]], **others)


def der(folder, name):
    return ssl.PEM_cert_to_DER_cert((folder / f"snp/{name}.pem").read_text())


@pytest.mark.filterwarnings("error")
def test_the_milan_report_verifies_without_a_warning(milan):
    claims = appraise(milan, approving(milan), THEN)
    assert claims.measurement.startswith("7a1e5c266c0108db")
    assert claims.report_data.hex().startswith("d447b55d197491bf")
    assert claims.tcb == {"bootloader": 3, "tee": 0, "snp": 8, "microcode": 115}
    assert len(milan.pack()) < 3_800


@pytest.mark.filterwarnings("ignore:Parsed a serial number")
def test_the_milan_report_is_refused_with_any_byte_changed(milan):
    demands = approving(milan)
    parts = [milan.report, *milan.collateral]
    for index, part in enumerate(parts):
        for changed in flips(part):
            report, *chain = [*parts[:index], changed, *parts[index + 1 :]]
            with refused():
                appraise(replace(milan, report=report, collateral=chain), demands, THEN)


@pytest.mark.parametrize(
    ("now", "why"), [(1.6805e9, "not valid until 2023-04-03"), (1.9015e9, "expired on 2030-04-03")]
)
def test_the_milan_report_is_refused_outside_its_dates(milan, now, why):
    with refused(f"VCEK.*{why}"):
        appraise(milan, approving(milan), now)


def test_a_report_with_debugging_on_is_refused(folder):
    sent = from_amd(folder, (folder / "snp/gsg_attestation.bin").read_bytes())
    with refused("debugging is on"):
        appraise(sent, approving(sent), THEN)


def test_another_chips_certificate_is_refused(folder, milan):
    chain = ((folder / "snp/gsg_vcek.der").read_bytes(), *milan.collateral[1:])
    with refused("signature does not match"):
        appraise(replace(milan, collateral=chain), approving(milan), THEN)


@pytest.mark.parametrize("product", ["milan", "genoa", "turin"])
def test_amds_roots_are_pinned_and_sign_their_own_line(folder, milan, product):
    ask, ark = der(folder, f"ask_{product}"), der(folder, f"ark_{product}")
    assert hashlib.sha256(ark).hexdigest() == VENDOR_ROOTS[product]
    assert amd.Certificate.load(ask).signed_by(amd.Certificate.load(ark))
    if product != "milan":
        mixed = replace(milan, collateral=(milan.collateral[0], ask, ark))
        with refused("VCEK certificate is not signed"):
            appraise(mixed, approving(milan), THEN)
        with refused("root that is not trusted"):
            appraise(milan, approving(milan, roots=[product]), THEN)


def test_the_tdx_quote_verifies_until_its_collateral_expires(intel):
    claims = appraise(intel, approving(intel), THEN)
    mrtd, rtmrs = intel.report[184:232], intel.report[376:568]
    assert mrtd.hex().startswith("91eb2b44d141d4ec")
    assert claims.measurement == hashlib.sha384(mrtd + rtmrs).hexdigest()
    assert claims.report_data.hex().startswith("9a9d48e7f6799642")
    assert claims.tdx_status == "UpToDate"
    assert len(intel.pack()) < 5_900
    assert appraise(intel, approving(intel), claims.expires - 1) == claims
    for now in (claims.expires, THEN + 31 * 86_400, 1_799_000_000, THEN - 2 * 86_400, -1):
        with refused():
            appraise(intel, approving(intel), now)


def test_the_outdated_tdx_quote_is_refused(folder, intel):
    quote = (folder / "tdx/tdx_quote_outdated").read_bytes()
    text = (folder / "tdx/tdx_quote_outdated_collateral.json").read_text()
    sent = replace(intel, report=quote, collateral=tdx.read_collateral(text))
    with refused("No matching TCB level"):
        appraise(sent, approving(sent), 1771498731)


def test_the_tdx_quote_is_refused_with_any_signed_byte_changed(intel):
    demands = approving(intel)
    for quote in flips(intel.report, [*range(764), *range(770, 1252)]):
        with refused():
            appraise(replace(intel, report=quote), demands, THEN)
    for index in range(3, 10):
        part, collateral = intel.collateral[index], list(intel.collateral)
        for collateral[index] in flips(part, range(0, len(part), 23)):
            with refused():
                appraise(replace(intel, collateral=collateral), demands, THEN)


def test_no_change_to_intels_pem_chains_changes_a_claim(intel):
    """They hold line ends and spare copies of certificates, which nothing reads."""
    demands, outcomes = approving(intel), []
    parts = [intel.report, *intel.collateral]
    for index in range(4):
        for changed in flips(parts[index], range(0 if index else 1252, len(parts[index]), 17)):
            quote, *collateral = [*parts[:index], changed, *parts[index + 1 :]]
            try:
                outcomes.append(appraise(Envelope("tdx", THEN, quote, collateral), demands, THEN))
            except BadInput:
                outcomes.append(None)
    assert None in outcomes
    assert all(one == appraise(intel, demands, THEN) for one in outcomes if one)


def test_real_reports_are_not_bound_to_our_keys(milan, intel):
    for sent in (milan, intel):
        with refused("bound to other keys"):
            attestation.check(sent.pack(), sent.report[0x50:0x90], approving(sent), THEN)
