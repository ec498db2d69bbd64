import os
import subprocess
import sys
from pathlib import Path

import pytest

# A private /run, for `ip netns` and the firewall's socket, and the test's own name server.
PRIVATE = """
mount -t tmpfs private /run
printf 'nameserver 192.0.2.1\n' >/run/resolv.conf
printf 'hosts: dns\n' >/run/nsswitch.conf
for name in resolv.conf nsswitch.conf; do
    target=$(realpath -m /etc/$name)
    case $target in /run/*) install -D /dev/null "$target" ;; esac
    mount --bind /run/$name "$target"
done
exec "$@"
"""
NEEDED = """
command -v systemd-socket-activate
ip netns add probe
ip link add v0 type veth peer name v1
tc qdisc add dev v0 root tbf rate 1mbit burst 2000 limit 2000
nft 'add table arp t; add table netdev t'
nft 'add chain netdev t c { type filter hook egress device v0 priority 0; }'
test -d /proc/sys/net/ipv6
"""


def in_namespaces(*command):
    isolated = "unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", PRIVATE, "sh"
    return subprocess.run(
        ["env", f"PATH={os.environ['PATH']}:/usr/sbin:/sbin", *isolated, *command],
        capture_output=True,
        text=True,
        timeout=380,
    )


@pytest.mark.parametrize("choice", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_a_capture_at_the_far_end_shows_silence(tmp_path, choice):
    if in_namespaces("sh", "-ec", NEEDED).returncode:
        pytest.skip("needs namespaces, ip, tc, nft, systemd-socket-activate, IPv6 and Linux 5.16")
    tests = Path(__file__).with_name("on_a_wire.py")
    options = f"--basetemp={tmp_path / 'inner'}", "-p", "no:cacheprovider", "-rP", "-m", choice
    done = in_namespaces(sys.executable, "-m", "pytest", tests, *options)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
