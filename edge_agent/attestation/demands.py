"""What a verifier demands, what the hardware claims, and whether the one meets the other."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from edge_agent.errors import BadInput
from scheduler.units import DAY

# SHA-256 of each root certificate's DER.
VENDOR_ROOTS = {
    "milan": "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
    "genoa": "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
    "turin": "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
    "intel": "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3",
}
TCB_PARTS = ("fmc", "bootloader", "tee", "snp", "microcode", "tdx_module", "tdx_evaluation")
TDX_STATUSES = (
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
)


@dataclass(frozen=True)
class Claims:
    """What a report says, once its signature and its chain hold."""

    measurement: str
    report_data: bytes
    tcb: Mapping[str, int]
    expires: float
    hazards: tuple[str, ...] = ()
    vmpl: int = 0
    tdx_status: str | None = None


@dataclass(frozen=True)
class Demands:
    """Digests are hex, in either case. A root may also be a name in `VENDOR_ROOTS`."""

    measurements: Collection[str]
    min_tcb: Mapping[str, int] = field(default_factory=dict, hash=False)
    max_age_s: float = 30 * DAY
    roots: Collection[str] = frozenset(VENDOR_ROOTS.values())
    max_vmpl: int = 0
    tdx_statuses: Collection[str] = frozenset({"UpToDate"})
    clock_slack_s: float = DAY

    def __post_init__(self) -> None:
        roots = (VENDOR_ROOTS.get(root.strip().lower(), root) for root in self.roots)
        tidied = {
            "measurements": frozenset(_digest(one, 48, "measurement") for one in self.measurements),
            "roots": frozenset(_digest(root, 32, "root's SHA-256") for root in roots),
            "min_tcb": {_word(part, TCB_PARTS): least for part, least in self.min_tcb.items()},
            "tdx_statuses": frozenset(_word(one, TDX_STATUSES) for one in self.tdx_statuses),
        }
        for name, value in tidied.items():
            if not value and name != "min_tcb":
                raise BadInput(f"no evidence could pass, since the list of {name} is empty")
            object.__setattr__(self, name, value)
        if any(type(least) is not int or least < 0 for least in self.min_tcb.values()):
            raise BadInput("each part of the minimum TCB must be a whole number, 0 or more")
        if not (0 < self.max_age_s < math.inf and 0 <= self.clock_slack_s < math.inf):
            raise BadInput("the maximum age must be above 0, and the clock's slack 0 or more")
        if self.max_vmpl not in range(4):
            raise BadInput(f"a VMPL is 0, 1, 2 or 3, not {self.max_vmpl}")

    def judge(self, claims: Claims) -> None:
        if claims.hazards:
            raise BadInput(f"the guest is not safe from its host: {', and '.join(claims.hazards)}")
        if claims.vmpl > self.max_vmpl:
            raise BadInput(
                f"the report was asked for at VMPL {claims.vmpl}, "
                f"and the highest allowed is {self.max_vmpl}"
            )
        if claims.measurement not in self.measurements:
            raise BadInput(f"the measurement {claims.measurement} is not an approved one")
        if claims.tdx_status is not None and claims.tdx_status not in self.tdx_statuses:
            raise BadInput(f"Intel rates the platform's TCB {claims.tdx_status}, which is refused")
        for part, version in claims.tcb.items():
            if version < (least := self.min_tcb.get(part, 0)):
                raise BadInput(f"the TCB's {part} is at {version}, below the minimum of {least}")


def _digest(text: str, size: int, what: str) -> str:
    """Tools print digests with colons, in groups, over several lines or after 0x."""
    digits = re.sub(r"[\s:\ufeff]", "", text.lower()).removeprefix("0x")
    if not re.fullmatch(f"[0-9a-f]{{{2 * size}}}", digits):
        raise BadInput(f"a {what} is {2 * size} hex digits, and {text[:120]!r} is not")
    return digits


def _word(text: str, known: tuple[str, ...]) -> str:
    for word in known:
        if word.lower() == text.strip().lower():
            return word
    raise BadInput(f"{text!r} is not one of {', '.join(known)}")
