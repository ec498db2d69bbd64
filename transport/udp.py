"""The socket. It stays bound through silence, since the kernel answers for a closed port."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlsplit

from transport.backlog import Backlog
from transport.contact import IP_UDP_HEADER_BYTES, Address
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
        with suppress(OSError):
            self._socket.sendto(datagram, (host, port))
            self.backlog.note_sent(len(datagram) + IP_UDP_HEADER_BYTES)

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
