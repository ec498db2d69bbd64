"""The socket. It stays bound through silence, since the kernel answers for a closed port."""

import fcntl
import ipaddress
import socket
import sys
import termios
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from transport.contact import Address
from transport.errors import TransportError

_LARGEST_DATAGRAM = 65_535
_RECEIVE_BUFFER_BYTES = 4 << 20
_DATAGRAMS_PER_TURN = 256


def split_address(text: str) -> Address:
    """`host:port` or `[v6]:port`."""
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.port is not None and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise TransportError(f"{text!r} is not HOST:PORT; write it like 10.0.0.1:4720")


def join_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def unsent_bytes(user_id: int, port: int | None = None) -> int:
    """What the kernel still holds of a port's datagrams, for a slow device or an ARP answer.

    Where the port is not known, or is not one of the user's, all of theirs count.
    """
    unsent = Counter[int | None]()
    for table in ("udp", "udp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, _, queues, _, _, owner, *_ = line.split()
                if int(owner) == user_id:
                    unsent[int(local[-4:], 16)] += int(queues.partition(":")[0], 16)
    return unsent.get(port, unsent.total())


class Backlog:
    """A socket's datagrams that wait in the kernel for a slow device, in the kernel's own units."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._began_at, self._added, self._largest = 0.0, 0, 1

    def seconds(self) -> float:
        """Until they have left, at the pace kept since there were last none."""
        if not (held := self._held()):
            return 0.0
        # Until one has left, the pace is taken to be the best that it could still prove to be.
        gone = max(self._added - held, self._largest)
        return held / gone * (time.monotonic() - self._began_at)

    @contextmanager
    def adding(self) -> Iterator[None]:
        if not (before := self._held()):
            self._began_at, self._added, self._largest = time.monotonic(), 0, 1
        yield
        added = max(0, self._held() - before)
        self._added, self._largest = self._added + added, max(self._largest, added)

    def _held(self) -> int:
        answer = fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(answer, sys.byteorder)


class Port:
    def __init__(self, address: Address) -> None:
        self._family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._socket = socket.socket(self._family, socket.SOCK_DGRAM)
        try:
            if not is_literal(address[0]):
                raise OSError("it must be an IP address, since a name would need a DNS query")
            if self._family == socket.AF_INET6:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
            self._socket.bind(address)
        except OSError as error:
            self._socket.close()
            cause = error.strerror or error
            raise TransportError(f"cannot listen on {join_address(address)}: {cause}") from None
        self._socket.setblocking(False)
        self.backlog = Backlog(self.fileno())

    @property
    def number(self) -> int:
        return int(self._socket.getsockname()[1])

    def fileno(self) -> int:
        return self._socket.fileno()

    def look_up(self, host: str) -> str:
        """May send a DNS query, so it belongs behind the gate."""
        found = socket.getaddrinfo(host, None, self._family, flags=socket.AI_V4MAPPED)
        return str(found[0][4][0])

    def send(self, datagram: bytes, address: Address) -> None:
        host, port = address
        if self._family == socket.AF_INET6 and ":" not in host:
            host = f"::ffff:{host}"
        # A modem that is down or a full buffer is loss like any other, which the link repairs.
        with suppress(OSError), self.backlog.adding():
            self._socket.sendto(datagram, (host, port))

    def receive(self) -> Iterator[tuple[bytes, Address]]:
        """What has arrived, but not so much that a flood could keep the caller from its work."""
        for _ in range(_DATAGRAMS_PER_TURN):
            try:
                datagram, source = self._socket.recvfrom(_LARGEST_DATAGRAM)
            except BlockingIOError:
                return
            yield datagram, (source[0], source[1])

    def close(self) -> None:
        self._socket.close()
