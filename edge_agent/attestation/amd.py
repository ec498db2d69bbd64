"""AMD's certificates: the root (ARK) signs the ASK, which signs each chip's VCEK."""

import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.hashes import SHA384

from edge_agent.attestation.collateral import certificates_in
from edge_agent.errors import BadInput
from scheduler.times import format_time

_AMD_ARC = "1.3.6.1.4.1.3704.1."
_PSS = padding.PSS(padding.MGF1(SHA384()), SHA384.digest_size)
_SERIAL_ZERO = bytes.fromhex("a003020102 020100")
_TABLE_ENTRY = struct.Struct("<16sII")
_UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


@dataclass(frozen=True)
class Certificate:
    der: bytes
    parsed: x509.Certificate
    key: CertificatePublicKeyTypes
    starts: float
    expires: float
    is_authority: bool
    amd_extensions: dict[str, bytes]

    @classmethod
    def load(cls, der: bytes) -> Certificate:
        # VCEKs have serial number 0, which cryptography warns of and means to refuse. So it
        # parses a copy numbered 1, and `signed_by` checks the bytes that AMD signed.
        copy = der[:16].replace(_SERIAL_ZERO, _SERIAL_ZERO[:-1] + b"\x01") + der[16:]
        try:
            parsed = x509.load_der_x509_certificate(copy)
            values = [extension.value for extension in parsed.extensions]
            key = parsed.public_key()
            starts = parsed.not_valid_before_utc.timestamp()
            expires = parsed.not_valid_after_utc.timestamp()
        except _UNREADABLE:
            raise BadInput("a certificate in the evidence is damaged") from None
        is_authority = any(isinstance(one, x509.BasicConstraints) and one.ca for one in values)
        amd_extensions = {
            one.oid.dotted_string.removeprefix(_AMD_ARC): one.value
            for one in values
            if isinstance(one, x509.UnrecognizedExtension)
        }
        return cls(der, parsed, key, starts, expires, is_authority, amd_extensions)

    def signed_by(self, issuer: Certificate) -> bool:
        if not (issuer.is_authority and isinstance(issuer.key, rsa.RSAPublicKey)):
            return False
        signature = self.parsed.signature
        end = 4 + len(self.parsed.tbs_certificate_bytes)
        signed, between = self.der[4:end], self.der[end : len(self.der) - len(signature)]
        # No signature covers the algorithm's second mention, or the count of unused bits.
        if between[:-5] not in signed or between[-1:] != b"\0":
            return False
        try:
            issuer.key.verify(signature, signed, _PSS, SHA384())
        except InvalidSignature, ValueError:
            return False
        return True


def check_chain(chain: Sequence[bytes], now: float) -> tuple[Certificate, float]:
    """The VCEK, and when the chain expires. The caller decides whether to trust the root."""
    if len(chain) != 3:
        raise BadInput("the evidence must hold three certificates: VCEK, ASK and ARK")
    vcek, ask, ark = map(Certificate.load, chain)
    for name, one, issuer in (("ARK", ark, ark), ("ASK", ask, ark), ("VCEK", vcek, ask)):
        if not one.signed_by(issuer):
            raise BadInput(f"the {name} certificate is not signed by its issuer")
        if now < one.starts:
            raise BadInput(f"the {name} certificate is not valid until {format_time(one.starts)}")
        if now >= one.expires:
            raise BadInput(f"the {name} certificate expired on {format_time(one.expires)}")
    return vcek, min(vcek.expires, ask.expires, ark.expires)


def load_all(files: Iterable[bytes]) -> list[Certificate]:
    """Every certificate among the files. What is missing is reported by whoever needs it."""
    found = []
    for data in files:
        for der in certificates_in(data):
            with suppress(BadInput):
                found.append(Certificate.load(der))
    return found


def table_entries(auxblob: bytes) -> list[bytes]:
    """The host's table: a GUID, an offset and a length for each entry, and then zeros."""
    entries = []
    for start in range(0, len(auxblob) - _TABLE_ENTRY.size + 1, _TABLE_ENTRY.size):
        guid, offset, length = _TABLE_ENTRY.unpack_from(auxblob, start)
        if not any(guid):
            break
        entries.append(auxblob[offset : offset + length])
    return entries
