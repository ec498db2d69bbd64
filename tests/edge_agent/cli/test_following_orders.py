"""Once an order holds, its command works the radio's switch and waits for the kernel's queue."""

import errno
import os
import socket

import pytest

from edge_agent.cli import emcon
from edge_agent.node import orders

BACKLOG = "the kernel still holds"


@pytest.fixture
def truck(bench):
    return bench.agent()


@pytest.fixture
def sockets(truck, monkeypatch):
    """The daemon's and another program's, with the doorbell open as a daemon holds it."""
    monkeypatch.setattr(emcon, "_DRAIN_PATIENCE", 0.1)
    os.mkfifo(truck.paths.doorbell)
    with (
        truck.paths.doorbell.open("r+b", buffering=0),
        socket.socket(type=socket.SOCK_DGRAM) as own,
        socket.socket(type=socket.SOCK_DGRAM) as other,
    ):
        for each in own, other:
            each.bind(("127.0.0.1", 0))
        with truck.write() as tx:
            tx.set_fact("port", own.getsockname()[1])
        yield own, other


def hold_a_datagram(sender):
    sender.sendto(b"unfinished", socket.MSG_MORE, sender.getsockname())


def test_silence_waits_for_the_daemon_s_datagrams_alone(cli, truck, sockets):
    own, other = sockets
    hold_a_datagram(other)
    assert BACKLOG not in cli(truck, "emcon", "set", "silent")
    hold_a_datagram(own)
    assert BACKLOG in cli(truck, "emcon", "set", "silent")


def test_silence_waits_although_the_store_cannot_name_the_port(cli, truck, sockets):
    hold_a_datagram(sockets[0])
    truck.paths.database.unlink()
    assert BACKLOG in cli(truck, "emcon", "set", "silent")


@pytest.mark.parametrize(
    ("failing", "words"),
    [
        ("sync_folder", ("emcon", "set", "silent")),
        ("write_atomically", ("emcon", "set", "silent", "--for", "1h")),
        ("write_atomically", ("emcon", "cancel", 1)),
        ("write_atomically", ("clock", "confirm")),
    ],
)
def test_silence_left_by_a_failing_disk_reaches_the_radio(
    cli, truck, tmp_path, monkeypatch, failing, words
):
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    switch = tmp_path / "switch"
    cli(truck, "config", "set", "emcon.command", f"echo $EDGE_AGENT_EMCON >{switch}")
    cli(truck, "emcon", "set", "restricted", "--for", "1h")
    monkeypatch.setattr(orders, failing, fail)
    assert "could not be saved" in cli(truck, *words, status=1)
    assert switch.read_text() == "silent\n"
