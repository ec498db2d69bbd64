"""Intel TDX quotes.

Given the collateral, dcap-qvl checks signatures, dates, revocation and TCB levels, and refuses a
guest that can be debugged, profiled or migrated. It ignores trailing bytes, so that is done here.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import dcap_qvl

from edge_agent.attestation.collateral import as_text, certificates_in, read_folder
from edge_agent.attestation.demands import Claims
from edge_agent.attestation.tsm import Answer
from edge_agent.errors import BadInput
from scheduler.times import format_time

# The collateral's fields in the order that they travel, and whether a file gives each in hex.
_FIELDS = {
    "pck_crl_issuer_chain": False,
    "tcb_info_issuer_chain": False,
    "qe_identity_issuer_chain": False,
    "tcb_info": False,
    "qe_identity": False,
    "tcb_info_signature": True,
    "qe_identity_signature": True,
    "root_ca_crl": True,
    "pck_crl": True,
}
_HEADER_SIZE = 48
_BODY_SIZE_IN_VERSION_4 = 584

Collateral = tuple[bytes, ...]


def gather(answer: Answer, folder: Path, now: float) -> tuple[bytes, Collateral]:
    """The quote without its padding, and the collateral in the folder that lasts longest."""
    quote = answer.outblob[: _length(answer.outblob)]
    fmspc = _fmspc(quote)
    usable, faults = [], []
    for path, data in read_folder(folder).items():
        text = as_text(data).strip()
        if text.startswith("{") or path.suffix.lower() == ".json":
            try:
                collateral = read_collateral(text)
                usable.append((authenticate(quote, collateral, now).expires, collateral))
            except BadInput as fault:
                faults.append(f"with {path.name}, {fault}")
    if not usable:
        why = "; ".join(faults) or "get it from Intel and put it in that folder as JSON"
        raise BadInput(f"{folder} has no collateral that verifies FMSPC {fmspc}'s quote: {why}")
    return quote, max(usable)[1]


def measurement(quote: bytes) -> str:
    """MRTD covers only the firmware. The kernel, its command line and the rest are in RTMRs."""
    body = _body(quote)
    registers = (body.mr_td, body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3)
    return hashlib.sha384(b"".join(registers)).hexdigest()


def authenticate(quote: bytes, collateral: Sequence[bytes], now: float) -> Claims:
    body = _body(quote)
    if len(collateral) != len(_FIELDS) + 1:
        raise BadInput("the evidence does not hold the parts of Intel's collateral")
    *parts, root = collateral
    try:
        fields = {
            name: part.hex() if in_hex else part.decode()
            for (name, in_hex), part in zip(_FIELDS.items(), parts, strict=True)
        }
        verified = dcap_qvl.QuoteVerifier(root).verify_with_policy(
            quote,
            dcap_qvl.QuoteCollateralV3.from_json(json.dumps(fields)),
            int(now),
            dcap_qvl.QuotePolicy.claims_only(int(now)),
        )
    except (ValueError, OverflowError) as error:
        raise BadInput(f"the TDX quote does not verify: {_one_line(error)}") from None
    claims = json.loads(verified.to_json())
    expires = min(claims["earliest_expiration_date"], claims["qe_iden_earliest_expiration_date"])
    if now >= expires:
        raise BadInput(f"Intel's collateral expired on {format_time(expires)}")
    return Claims(
        measurement=measurement(quote),
        report_data=body.report_data,
        tcb={
            "tdx_module": body.tee_tcb_svn[0],
            "tdx_evaluation": claims["tcb"]["eval_data_number"],
        },
        expires=expires,
        tdx_status=claims["tcb"]["status"],
    )


def read_collateral(text: str) -> Collateral:
    try:
        fields = json.loads(text)
        parts = [
            bytes.fromhex(fields[name]) if in_hex else fields[name].encode()
            for name, in_hex in _FIELDS.items()
        ]
        return (*parts, certificates_in(parts[0])[-1])
    except json.JSONDecodeError as error:
        raise BadInput(f"the JSON is damaged at line {error.lineno}: {error.msg}") from None
    except KeyError as error:
        raise BadInput(f"the field {error} is missing") from None
    except ValueError, TypeError, AttributeError, IndexError, RecursionError:
        raise BadInput("the file is damaged, or is not collateral") from None


def _length(quote: bytes) -> int:
    """Where the quote says that it ends. Version 5 gives its body's type and size."""

    def number(start: int, size: int) -> int:
        return int.from_bytes(quote[start : start + size], "little")

    body_size = 6 + number(_HEADER_SIZE + 2, 4) if number(0, 2) == 5 else _BODY_SIZE_IN_VERSION_4
    return _HEADER_SIZE + body_size + 4 + number(_HEADER_SIZE + body_size, 4)


def _body(quote: bytes) -> dcap_qvl.TdReport10:
    if _length(quote) != len(quote):
        raise BadInput("the TDX quote is cut short, or other bytes follow it")
    try:
        body = dcap_qvl.Quote.parse(quote).report
    except ValueError as error:
        raise BadInput(f"the TDX quote is damaged: {_one_line(error)}") from None
    if isinstance(body, dcap_qvl.SgxEnclaveReport):
        raise BadInput("the quote is from an SGX enclave, not a TDX guest")
    return body


def _fmspc(quote: bytes) -> str:
    _body(quote)
    try:
        return dcap_qvl.Quote.parse(quote).fmspc()
    except ValueError:
        raise BadInput(
            "the TDX quote holds no PCK certificate; the host must be registered with Intel"
        ) from None


def _one_line(error: Exception) -> str:
    """The library may quote the evidence, and adds a backtrace if RUST_BACKTRACE is set."""
    text = " ".join(str(error).partition("Stack backtrace")[0].split())
    text = text.removeprefix("Verification failed: ")
    return "".join(filter(str.isprintable, text))[:200]
