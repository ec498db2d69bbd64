"""AMD SEV-SNP reports, laid out as in the SEV-SNP firmware ABI (AMD publication 56860)."""

from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.hashes import SHA384

from edge_agent.attestation import amd
from edge_agent.attestation.collateral import read_folder
from edge_agent.attestation.demands import Claims
from edge_agent.attestation.tsm import Answer
from edge_agent.errors import BadInput

_SIZE = 0x4A0
_VERSION = slice(0x00, 0x04)
_POLICY = slice(0x08, 0x10)
_VMPL = slice(0x30, 0x34)
_ALGORITHM = slice(0x34, 0x38)
_KEY_FLAGS = slice(0x48, 0x4C)
_REPORT_DATA = slice(0x50, 0x90)
_MEASUREMENT = slice(0x90, 0xC0)
_REPORTED_TCB = slice(0x180, 0x188)
_CHIP_ID = slice(0x1A0, 0x1E0)
_LAUNCH_TCB = slice(0x1F0, 0x1F8)
_SIGNED = slice(0, 0x2A0)
_R = slice(0x2A0, 0x2E8)
_S = slice(0x2E8, 0x330)
_PADDING = slice(0x330, _SIZE)

_HAZARDS = {
    1 << 19: "debugging is on",
    1 << 18: "a migration agent may export its memory",
    1 << 21: "its memory may lie on CXL devices",
    -1 << 26: "its policy has bits that this version does not know",
}
# Which byte of a TCB version holds each part, and which VCEK extension repeats it.
_BEFORE_TURIN = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_TURIN = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}
_LAYOUTS = dict.fromkeys((b"Milan", b"Genoa", b"Siena"), _BEFORE_TURIN) | {b"Turin": _TURIN}
_EXTENSIONS = {"bootloader": "3.1", "tee": "3.2", "snp": "3.3", "microcode": "3.8", "fmc": "3.9"}
_PRODUCT_EXTENSION = "2"
_CHIP_EXTENSION = "4"


def gather(answer: Answer, folder: Path, now: float) -> tuple[bytes, tuple[bytes, ...]]:
    """The report and its chain, picked by signature from the host's table and the folder."""
    report = answer.outblob
    _check_form(report)
    known = amd.load_all([*read_folder(folder).values(), *amd.table_entries(answer.auxblob)])
    # Of two issues of one certificate, the older is likelier to suit a verifier's slow clock.
    known.sort(key=lambda one: (not one.starts <= now < one.expires, one.starts))
    vcek = next((one for one in known if _signed_by(report, one)), None)
    if vcek is None:
        raise BadInput(
            f"neither the host nor {folder} has the VCEK certificate for chip "
            f"{report[_CHIP_ID].hex()} at TCB {report[_REPORTED_TCB].hex()}; "
            "get it from AMD and put it in that folder"
        )
    chain = [vcek]
    for name in ("ASK", "ARK"):
        issuer = next((one for one in known if chain[-1].signed_by(one)), None)
        if issuer is None:
            raise BadInput(
                f"neither the host nor {folder} has the {name} certificate above this VCEK; "
                "get this processor's cert_chain from AMD and put it in that folder"
            )
        chain.append(issuer)
    return report, tuple(one.der for one in chain)


def measurement(report: bytes) -> str:
    _check_form(report)
    return report[_MEASUREMENT].hex()


def authenticate(report: bytes, collateral: Sequence[bytes], now: float) -> Claims:
    _check_form(report)
    vcek, expires = amd.check_chain(collateral, now)
    if not _signed_by(report, vcek):
        raise BadInput("the report's signature does not match its VCEK certificate")
    layout = _layout(vcek)
    _check_endorsement(report, vcek, layout)
    # Firmware can be updated under a running guest, which the old one may have exposed.
    reported, launched = report[_REPORTED_TCB], report[_LAUNCH_TCB]
    policy = _number(report[_POLICY])
    return Claims(
        measurement=measurement(report),
        report_data=report[_REPORT_DATA],
        tcb={part: min(reported[at], launched[at]) for part, at in layout.items()},
        expires=expires,
        hazards=tuple(hazard for bits, hazard in _HAZARDS.items() if policy & bits),
        vmpl=_number(report[_VMPL]),
    )


def _check_form(report: bytes) -> None:
    if len(report) != _SIZE:
        raise BadInput(f"an SEV-SNP report has {_SIZE} bytes, and this one has {len(report)}")
    if not 2 <= (version := _number(report[_VERSION])) <= 5:
        raise BadInput(f"the SEV-SNP report has version {version}; versions 2 to 5 are known")
    if _number(report[_ALGORITHM]) != 1 or any(report[_PADDING]):
        raise BadInput("the report's signature is not a plain ECDSA P-384 one")
    if _number(report[_KEY_FLAGS]) & 0b11110:
        raise BadInput("the report is unsigned or signed with a VLEK; only a VCEK is accepted")


def _signed_by(report: bytes, vcek: amd.Certificate) -> bool:
    key = vcek.key
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        return False
    signature = encode_dss_signature(_number(report[_R]), _number(report[_S]))
    try:
        key.verify(signature, report[_SIGNED], ec.ECDSA(SHA384()))
    except InvalidSignature:
        return False
    return True


def _layout(vcek: amd.Certificate) -> dict[str, int]:
    # An IA5String, such as "Milan-B0".
    product = vcek.amd_extensions.get(_PRODUCT_EXTENSION, b"")[2:].partition(b"-")[0]
    if product not in _LAYOUTS:
        raise BadInput("the VCEK certificate is not for a Milan, Genoa or Turin processor")
    return _LAYOUTS[product]


def _check_endorsement(report: bytes, vcek: amd.Certificate, layout: dict[str, int]) -> None:
    """Otherwise a key taken from old firmware could sign a report that claims to be new."""
    for part, at in layout.items():
        integer = vcek.amd_extensions.get(_EXTENSIONS[part], b"")
        if integer[:1] != b"\x02" or int.from_bytes(integer[2:]) != report[_REPORTED_TCB][at]:
            raise BadInput(f"the VCEK certificate is for another {part} version than the report")
    # Turin's id has 8 bytes. A host may blank the report's, and the signature still names the chip.
    chip = vcek.amd_extensions.get(_CHIP_EXTENSION, b"")
    if not chip or report[_CHIP_ID] not in (chip.ljust(64, b"\0"), bytes(64)):
        raise BadInput("the VCEK certificate is for another chip than the report")


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")
