"""A TDX platform under a root of our own. It serves in `Tsm` as an `SnpChip` does."""

import hashlib
import json
import struct
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.attestation.forge import ALWAYS, Chip, certify, der_integer, named, when

SEPT_VE_DISABLE = 1 << 28
INTEL_QE_VENDOR = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
QE_SIGNER = b"\xdc" * 32
FMSPC = "00806F050000"


def der(tag, *contents):
    body = b"".join(contents)
    size = len(body).to_bytes((len(body).bit_length() + 7) // 8)
    return bytes([tag]) + (size if len(body) < 128 else bytes([0x80 + len(size)]) + size) + body


def sgx_extension():
    def entry(value, *arcs):
        return der(0x30, der(6, bytes.fromhex("2a864886f84d010d01"), bytes(arcs)), value)

    tcb = [entry(der_integer(3), 2, arc) for arc in range(1, 18)]
    value = der(
        0x30,
        entry(der(4, bytes(16)), 1),
        entry(der(0x30, *tcb, entry(der(4, b"\x03" * 16), 2, 18)), 2),
        entry(der(4, bytes(2)), 3),
        entry(der(4, bytes.fromhex(FMSPC)), 4),
        entry(der(10, b"\0"), 5),
    )
    return x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.840.113741.1.13.1"), value)


def sign(key, data):
    r, s = utils.decode_dss_signature(key.sign(data, ec.ECDSA(hashes.SHA256())))
    return r.to_bytes(32) + s.to_bytes(32)


def sized(data):
    return struct.pack("<I", len(data)) + data


@dataclass
class TdxChip(Chip):
    registers: tuple = tuple(bytes([n]) * 48 for n in range(1, 6))  # MRTD, then RTMR 0 to 3
    attributes: int = SEPT_VE_DISABLE
    version: int = 4
    service_td: bytes = bytes(48)
    provider = "tdx_guest"
    privlevel_floor = 0

    def __post_init__(self):
        issuers = {"root": "root", "platform": "root", "signing": "root", "pck": "platform"}
        self.keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in [*issuers, "quote"]}
        self.certificates = {}
        for serial, (name, issuer) in enumerate(issuers.items(), 1):
            extensions = [x509.BasicConstraints(name in issuers.values(), None)]
            extensions += [sgx_extension()] * (name == "pck")
            self.certificates[name] = certify(
                name, self.keys[name], issuer, self.keys[issuer], extensions, serial=serial
            )
        self.root = self.certificates["root"].fingerprint(hashes.SHA256()).hex()
        self.measurement = hashlib.sha384(b"".join(self.registers)).hexdigest()

    def pem(self, *names):
        return b"".join(self.certificates[name].public_bytes(Encoding.PEM) for name in names)

    def report(self, report_data, vmpl=0):
        svn = bytes([5, 0, 3]).ljust(16, b"\0")
        body = svn + bytes(104) + struct.pack("<QQ", self.attributes, 0xE7) + self.registers[0]
        body += bytes(144) + b"".join(self.registers[1:]) + report_data
        if self.version == 5:
            body = struct.pack("<H", 3) + sized(body + svn + self.service_td)
        signed = struct.pack("<HHI4x16s20x", self.version, 2, 0x81, INTEL_QE_VENDOR) + body
        public = self.keys["quote"].public_key()
        point = public.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)[1:]
        vouched = hashlib.sha256(point + bytes(32)).digest()
        enclave = struct.pack("<48xB79x32s96xHH60x64s", 0x11, QE_SIGNER, 2, 4, vouched)
        certification = enclave + sign(self.keys["pck"], enclave) + struct.pack("<H32xH", 32, 5)
        certification += sized(self.pem("pck", "platform", "root") + b"\0")
        proof = sign(self.keys["quote"], signed) + point + b"\x06\0" + sized(certification)
        return signed + sized(proof) + bytes(70)

    def crl(self, issuer, valid, revoked):
        builder = x509.CertificateRevocationListBuilder(named(issuer), *map(when, valid))
        for name in revoked:
            serial = self.certificates[name].serial_number
            entry = x509.RevokedCertificateBuilder(serial, when(valid[0])).build()
            builder = builder.add_revoked_certificate(entry)
        builder = builder.add_extension(x509.CRLNumber(1), False)
        return builder.sign(self.keys[issuer], hashes.SHA256()).public_bytes(Encoding.DER).hex()

    def collateral(self, valid=ALWAYS, status="UpToDate", revoked=()):
        issued, expires = (f"{when(one):%Y-%m-%dT%H:%M:%SZ}" for one in valid)
        common = {"issueDate": issued, "nextUpdate": expires, "tcbEvaluationDataNumber": 17}
        tcb = {
            "sgxtcbcomponents": [{"svn": 3}] * 16,
            "tdxtcbcomponents": [{"svn": 0}] * 16,
            "pcesvn": 3,
        }
        tcb_info = {
            "id": "TDX",
            "version": 3,
            "fmspc": FMSPC,
            "pceId": "0000",
            "tcbType": 0,
            "tdxModule": {"mrsigner": "0" * 96, "attributes": "0" * 16, "attributesMask": "F" * 16},
            "tcbLevels": [{"tcb": tcb, "tcbDate": issued, "tcbStatus": status}],
        }
        qe_identity = {
            "id": "TD_QE",
            "version": 2,
            "miscselect": "0" * 8,
            "miscselectMask": "F" * 8,
            "attributes": "11" + "0" * 30,
            "attributesMask": "F" * 32,
            "mrsigner": QE_SIGNER.hex(),
            "isvprodid": 2,
            "tcbLevels": [{"tcb": {"isvsvn": 4}, "tcbDate": issued, "tcbStatus": "UpToDate"}],
        }
        fields = {
            "pck_crl_issuer_chain": self.pem("platform", "root").decode(),
            "root_ca_crl": self.crl("root", valid, revoked),
            "pck_crl": self.crl("platform", valid, revoked),
        }
        for name, document in (("tcb_info", tcb_info), ("qe_identity", qe_identity)):
            fields[name] = json.dumps(document | common)
            fields[f"{name}_signature"] = sign(self.keys["signing"], fields[name].encode()).hex()
            fields[f"{name}_issuer_chain"] = self.pem("signing", "root").decode()
        return json.dumps(fields, indent=1)
