"""An SEV-SNP chip under a root of our own, and a stand-in for the kernel's configfs-tsm folder.

    chip = SnpChip()
    with Tsm(tmp_path / "tsm", chip) as tsm:
        evidence = attestation.produce(b"keys", tmp_path / "collateral", tsm.root)
    attestation.check(evidence, b"keys", chip.demands(), time.time())

Any process may use `tsm.root` while the block lasts. A verifier needs `chip.root` among its roots
and `chip.measurement` among its measurements, both in hex. Change `tsm.chip` for another guest.
"""

import functools
import hashlib
import os
import struct
import threading
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils
from cryptography.hazmat.primitives.serialization import Encoding

from edge_agent.attestation import Demands
from edge_agent.attestation.tsm import ENTRY

ALWAYS = (0, 4_000_000_000)
DEBUG_POLICY = 0xB0000
GUIDS = (
    "63da758d-e664-4564-adc5-f4b93be8accd",
    "4ab7b379-bbac-4fe4-a02f-05aef327c782",
    "c0b406a4-a803-4952-9743-3fb6014cd0ae",
)
TCB = {"fmc": 1, "bootloader": 4, "tee": 2, "snp": 24, "microcode": 219}


def when(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def named(name):
    return x509.Name.from_rfc4514_string(f"CN={name}")


def certify(name, key, issuer, issuer_key, extensions, valid=ALWAYS, serial=1):
    builder = x509.CertificateBuilder(
        named(issuer), named(name), key.public_key(), serial, when(valid[0]), when(valid[1])
    )
    for extension in extensions:
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    if isinstance(issuer_key, rsa.RSAPrivateKey):
        pss = padding.PSS(padding.MGF1(hashes.SHA384()), 48)
        return builder.sign(issuer_key, hashes.SHA384(), rsa_padding=pss)
    return builder.sign(issuer_key, hashes.SHA256())


def der_integer(number):
    size = number.bit_length() // 8 + 1
    return bytes([2, size]) + number.to_bytes(size)


@functools.cache
def authority(vendor):
    """The ASK's key, the ASK and the ARK. Chips of one vendor share them."""
    ark_key, ask_key = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    may_sign = [x509.BasicConstraints(True, None)]
    ask = certify("ASK", ask_key, "ARK", ark_key, may_sign)
    ark = certify("ARK", ark_key, "ARK", ark_key, may_sign)
    return ask_key, ask.public_bytes(Encoding.DER), ark.public_bytes(Encoding.DER)


class Chip:
    def demands(self, **others):
        return Demands(**{"measurements": [self.measurement], "roots": [self.root], **others})


@dataclass
class SnpChip(Chip):
    measurement: str = "5a" * 48
    policy: int = 0x30000
    tcb: dict = field(default_factory=TCB.copy)
    product: str = "Milan-B0"
    vendor: str = "ours"
    valid: tuple = ALWAYS
    host_gives_certificates: bool = True
    privlevel_floor: int = 0
    # Bytes by offset, written into each report before it is signed.
    overwrite: dict = field(default_factory=dict)
    provider = "sev_guest"

    def __post_init__(self):
        self.key = ec.generate_private_key(ec.SECP384R1())
        self.chip_id = os.urandom(8 if self.product == "Turin" else 64)
        self.chain = (self.vcek(self.valid), *authority(self.vendor)[1:])
        self.root = hashlib.sha256(self.chain[-1]).hexdigest()

    def vcek(self, valid):
        arcs = {"bootloader": 1, "tee": 2, "snp": 3, "microcode": 8}
        if self.product == "Turin":
            arcs["fmc"] = 9
        values = {f"3.{arc}": der_integer(self.tcb[part]) for part, arc in arcs.items()}
        values["2"] = bytes([0x16, len(self.product)]) + self.product.encode()
        values["4"] = self.chip_id
        extensions = [
            x509.UnrecognizedExtension(x509.ObjectIdentifier(f"1.3.6.1.4.1.3704.1.{arc}"), value)
            for arc, value in values.items()
        ]
        vcek = certify("VCEK", self.key, "ASK", authority(self.vendor)[0], extensions, valid)
        return vcek.public_bytes(Encoding.DER)

    def tcb_version(self, **changes):
        fmc, bootloader, tee, snp, microcode = ({**self.tcb, **changes}[part] for part in TCB)
        if self.product == "Turin":
            return bytes([fmc, bootloader, tee, snp, 0, 0, 0, microcode])
        return bytes([bootloader, tee, 0, 0, 0, 0, snp, microcode])

    def report(self, report_data, vmpl=0):
        body = bytearray(0x2A0)
        fields = {
            0x00: struct.pack("<IIQ", 3, 0, self.policy),
            0x30: struct.pack("<II", vmpl, 1),
            0x50: report_data,
            0x90: bytes.fromhex(self.measurement),
            0x1A0: self.chip_id,
            **dict.fromkeys((0x38, 0x180, 0x1E0, 0x1F0), self.tcb_version()),
        }
        for offset, value in (*fields.items(), *self.overwrite.items()):
            body[offset : offset + len(value)] = value
        r, s = utils.decode_dss_signature(self.key.sign(bytes(body), ec.ECDSA(hashes.SHA384())))
        return bytes(body) + r.to_bytes(72, "little") + s.to_bytes(72, "little") + bytes(368)

    def auxblob(self):
        if not self.host_gives_certificates:
            return b""
        table, offset = b"", 24 * 4
        for guid, der in zip(GUIDS, self.chain, strict=True):
            table += uuid.UUID(guid).bytes + struct.pack("<II", offset, len(der))
            offset += len(der)
        return (table + bytes(24) + b"".join(self.chain)).ljust(8192, b"\0")


class Tsm:
    """The entry is made beforehand, as root makes it for a daemon without privileges.

    `outblob` is a named pipe, so a report is made when it is read, from what was last written.
    Writes are counted then too. Where the kernel would answer EINVAL, the report is empty.
    """

    def __init__(self, root, chip):
        self.root, self.entry, self.chip = root, root / ENTRY, chip
        self.reports = 0
        self.conflicts = 0  # So many of the next requests meet another process's write.
        self._generation = 0
        self._written = {"inblob": b"", "privlevel": b"0"}
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self.entry.mkdir(parents=True, exist_ok=True)
        files = {"provider": f"{self.chip.provider}\n", "generation": "0\n", "inblob": ""}
        if self.chip.provider == "sev_guest":
            files |= {"privlevel": "", "auxblob": ""}
            files["privlevel_floor"] = f"{self.chip.privlevel_floor}\n"
        for name, text in files.items():
            (self.entry / name).write_text(text)
        self._new_pipe()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        while self._thread.is_alive():
            os.close(os.open(self.entry / "outblob", os.O_RDONLY | os.O_NONBLOCK))
            self._thread.join(0.01)
        (self.entry / "outblob").unlink()

    def _new_pipe(self):
        os.mkfifo(self.entry / "next")
        (self.entry / "next").replace(self.entry / "outblob")

    def _serve(self):
        while not self._stopping:
            with (self.entry / "outblob").open("wb", buffering=0) as pipe:
                if self._stopping:
                    return
                self._new_pipe()  # Or a slow reader would get two reports.
                try:
                    pipe.write(self._answer())
                except BrokenPipeError:
                    continue  # The reader was killed.

    def _answer(self):
        for name in self._written:
            path = self.entry / name
            if path.exists() and (value := path.read_bytes()):
                self._written[name] = value
                self._generation += 1
                path.write_bytes(b"")
        if self.conflicts:
            self.conflicts -= 1
            self._written["inblob"] = os.urandom(64)
            self._generation += 1
        (self.entry / "generation").write_text(f"{self._generation}\n")
        inblob, level = self._written["inblob"], int(self._written["privlevel"])
        if len(inblob) != 64 or not self.chip.privlevel_floor <= level <= 3:
            return b""
        if self.chip.provider == "sev_guest":
            (self.entry / "auxblob").write_bytes(self.chip.auxblob())
        self.reports += 1
        return self.chip.report(inblob, level)
