"""Evidence that approved code runs in an AMD SEV-SNP or Intel TDX guest. Nothing is fetched."""

from edge_agent.attestation.demands import VENDOR_ROOTS, Demands
from edge_agent.attestation.evidence import Attested, check, describe, produce
from edge_agent.attestation.tsm import TSM_ROOT

__all__ = ["TSM_ROOT", "VENDOR_ROOTS", "Attested", "Demands", "check", "describe", "produce"]
