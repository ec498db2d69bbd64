"""Producing and checking evidence.

A report holds no time. So its 64 bytes of report data are a hash of the binding and of the time
that the guest's own code gives, and neither can be changed afterwards.
"""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edge_agent.attestation import snp, tdx, tsm
from edge_agent.attestation.demands import Claims, Demands
from edge_agent.attestation.envelope import Envelope
from edge_agent.errors import BadInput, Failure
from scheduler.times import format_time

_PROVIDERS = {"sev_guest": "sev-snp", "tdx_guest": "tdx"}
_PLATFORMS = {"sev-snp": snp, "tdx": tdx}


@dataclass(frozen=True)
class Attested:
    platform: str
    measurement: str
    tcb: Mapping[str, int]
    made_at: float
    valid_until: float


def produce(
    binding: bytes, collateral_folder: Path, tsm_root: Path = tsm.TSM_ROOT, now: float | None = None
) -> bytes:
    """Evidence that this guest vouches for `binding` now, with all that a verifier needs.

    Raises Failure if the kernel gives no report, and BadInput if collateral is missing or stale.
    """
    made_at = int(time.time() if now is None else now)
    asked = report_data(binding, made_at)
    answer = tsm.request(asked, tsm_root)
    if answer.provider not in _PROVIDERS:
        raise Failure(f"this guest's reports come from {answer.provider!r}, not SEV-SNP or TDX")
    platform = _PROVIDERS[answer.provider]
    report, collateral = _PLATFORMS[platform].gather(answer, collateral_folder, made_at)
    evidence = Envelope(platform, made_at, report, collateral).pack()
    # A fault is cheaper to find here than at the far end of the link.
    if _authenticate(Envelope.unpack(evidence), made_at).report_data != asked:
        raise Failure("the kernel's report answers another request")
    return evidence


def check(evidence: bytes, binding: bytes, demands: Demands, now: float) -> Attested:
    """What the evidence proves. Raises BadInput, with the reason, if it falls short."""
    envelope = Envelope.unpack(evidence)
    claims = appraise(envelope, demands, now)
    made_at = envelope.made_at
    if claims.report_data != report_data(binding, made_at):
        raise BadInput("the evidence is bound to other keys, or its date was changed")
    if made_at > now + demands.clock_slack_s:
        raise BadInput(
            f"the evidence is dated {format_time(made_at)}, in the future; check both clocks"
        )
    if now >= made_at + demands.max_age_s:
        raise BadInput(f"the evidence is too old: it was made on {format_time(made_at)}")
    valid_until = min(claims.expires, made_at + demands.max_age_s)
    return Attested(envelope.platform, claims.measurement, claims.tcb, made_at, valid_until)


def describe(evidence: bytes) -> tuple[str, str]:
    """The platform and the measurement that the evidence names. Nothing is checked."""
    envelope = Envelope.unpack(evidence)
    return envelope.platform, _PLATFORMS[envelope.platform].measurement(envelope.report)


def appraise(envelope: Envelope, demands: Demands, now: float) -> Claims:
    """Every check but those of the binding and the age."""
    root = hashlib.sha256(envelope.collateral[-1]).hexdigest()
    if root not in demands.roots:
        raise BadInput(f"the evidence rests on a root that is not trusted, with SHA-256 {root}")
    claims = _authenticate(envelope, now)
    demands.judge(claims)
    return claims


def report_data(binding: bytes, made_at: int) -> bytes:
    return hashlib.sha512(b"edge-agent evidence 1\0" + made_at.to_bytes(8) + binding).digest()


def _authenticate(envelope: Envelope, now: float) -> Claims:
    platform = _PLATFORMS[envelope.platform]
    claims: Claims = platform.authenticate(envelope.report, envelope.collateral, now)
    return claims
