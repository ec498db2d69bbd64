"""The service files, the firewall, the bundle and its installer. Nothing here changes the host."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

PROJECT = Path(__file__).parents[1]
CONFIGS = PROJECT / "configs"
BIN = Path(sys.executable).parent
SEARCH_PATH = os.pathsep.join([str(BIN), os.environ["PATH"], "/usr/sbin", "/sbin"])

bundler = SimpleNamespace(**runpy.run_path(str(PROJECT / "packaging" / "bundle.py")))
HERE = bundler.Target(platform.machine(), ".".join(platform.python_version_tuple()[:2]))


def needs(*tools):
    absent = [tool for tool in tools if not shutil.which(tool, path=SEARCH_PATH)]
    return pytest.mark.skipif(bool(absent), reason=f"not installed: {', '.join(absent)}")


def run(*command, **variables):
    environment = os.environ | {"PATH": SEARCH_PATH} | variables
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


@needs("systemd-analyze")
def test_the_service_is_hardened():
    unit = CONFIGS / "edge-agent.service"
    done = run("systemd-analyze", "security", "--offline=true", "--threshold=37", unit)
    assert done.returncode == 0, done.stdout + done.stderr


@needs("systemd-analyze")
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    for unit in [*CONFIGS.glob("*.service"), *CONFIGS.glob("*.socket")]:
        text = unit.read_text().replace("/opt/edge-agent/current/bin", str(BIN))
        (tmp_path / unit.name).write_text(text.replace("/usr/local/bin", str(CONFIGS)))
    done = run("systemd-analyze", "verify", "--man=no", *tmp_path.iterdir())
    assert done.returncode == 0, done.stderr
    assert "edge-agent" not in done.stderr


# A radio whose far end is in the same private namespace. `sent` counts the frames that it sends
# for a broadcast, a datagram that needs ARP, an IPv6 multicast, and a raw frame.
RADIO = r"""
ip link add radio0 type veth peer name far0
ip address add 192.0.2.1/24 dev radio0
ip link set far0 up
ip link set radio0 up
[ ! -d /proc/sys/net/ipv6 ] || ip address add 2001:db8::1/64 dev radio0 nodad
frames() { awk '$1 == "radio0:" { print $11 }' /proc/net/dev; }
sent() {
    before=$(frames)
    ip neigh flush all
    python -IS -c '
from contextlib import suppress
from socket import *
for family, kind, address in [
    (AF_INET, SOCK_DGRAM, ("192.0.2.255", 9)),
    (AF_INET, SOCK_DGRAM, ("192.0.2.2", 9)),
    (AF_INET6, SOCK_DGRAM, ("ff02::1", 9, 0, if_nametoindex("radio0"))),
    (AF_PACKET, SOCK_RAW, ("radio0", 0x88B5)),
]:
    with suppress(OSError), socket(family, kind) as channel:
        channel.setsockopt(SOL_SOCKET, SO_BROADCAST, 1)
        channel.sendto(bytes(60), address)
'
    echo $(($(frames) - before))
}
order() { echo "$1" | $firewall serve | grep -qx done; }
"""


@pytest.fixture
def with_radio(tmp_path):
    isolated = "unshare", "--map-root-user", "--net", "sh", "-ec"
    probe = "ip link add v0 type veth peer name v1; nft add table arp t; nft add table netdev t; "
    probe += "nft add chain netdev t c '{ type filter hook egress device v0 priority 0; }'"
    if run("sh", "-c", '"$@"', "sh", *isolated, probe).returncode:
        pytest.skip("needs nft, ip, a private network namespace and Linux 5.16")
    shutil.copy(CONFIGS / "edge-agent-silent.nft", tmp_path)

    def script(text, radios="radio0  # the modem\nppp0\n"):
        (tmp_path / "radios").write_text(radios)
        return run(
            *isolated,
            RADIO + text,
            firewall=str(CONFIGS / "edge-agent-firewall"),
            CONFIGURATION_DIRECTORY=str(tmp_path),
            RUNTIME_DIRECTORY=str(tmp_path / "run"),
        )

    return script


def test_the_firewall_is_silent_until_told_otherwise(with_radio):
    done = with_radio("""
        $firewall apply; sent
        order open; sent
        order silent; sent
        order restricted; $firewall apply; sent
        order garbled; sent
        nft flush ruleset; $firewall apply; sent
    """)
    assert done.returncode == 0, done.stderr
    transmitted = [int(count) > 0 for count in done.stdout.split()]
    assert transmitted == [False, True, False, True, False, False]


def test_a_radio_that_appears_later_can_send_only_raw_frames_until_udev_sees_it(with_radio):
    done = with_radio("""
        $firewall apply; nft delete table netdev edge_agent_silent; sent
        $firewall apply; sent
    """)
    assert done.stdout.split() == ["1", "0"], done.stderr


def test_the_firewall_leaves_other_interfaces_alone(with_radio):
    done = with_radio("order silent; sent", radios="ppp0\n")
    assert int(done.stdout) >= 3


@pytest.mark.parametrize("radios", ["", "# none\n", 'radio0"\n', "*\n"])
def test_a_bad_list_of_radios_is_not_taken_for_silence(with_radio, radios):
    done = with_radio("echo silent | $firewall serve", radios)
    assert done.returncode == 1
    assert "done" not in done.stdout
    assert "interface" in done.stderr


@needs("bash")
def test_bash_completes_commands_and_options():
    script = """
        source <(_EDGE_AGENT_COMPLETE=source_bash edge-agent)
        read -ra spec < <(complete -p edge-agent)
        tab() {
            COMP_WORDS=(edge-agent "$@") COMP_CWORD=$#
            "${spec[-2]}" edge-agent
            echo "${COMPREPLY[*]}"
        }
        tab em; tab emcon s; tab window add --ra
    """
    assert run("bash", "-c", script).stdout.splitlines() == ["emcon", "set show", "--rate"]


def make_wheel(folder, name, version="1", requires=(), files=()):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    contents = dict(files) | {
        "{}/METADATA": "\n".join(fields + [f"Requires-Dist: {one}" for one in requires]),
        "{}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "{}/RECORD": "",
    }
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for inner, text in contents.items():
            archive.writestr(inner.format(f"{stem}.dist-info"), text)
    return bundler.Wheel.at(path)


def gathered(folder, target, ours, index, pins=None):
    """Names in the bundle, where `index` maps each package to its requirements."""

    def fetch(asked):
        for name, version in (pin.split("==") for pin in asked):
            yield make_wheel(folder, name, version, index.get(name, ())).path

    pins = pins or {name: f"{name}==1" for name in ["pip", *index]}
    wheels = bundler.gather(make_wheel(folder, "ours", requires=ours), target, pins, fetch)
    return {wheel.name for wheel in wheels} - {"ours", "pip"}


@pytest.mark.parametrize(
    ("target", "expected"),
    [(("aarch64", "3.16"), {"arm", "new"}), (("x86_64", "3.15"), {"old"})],
)
def test_markers_are_judged_for_the_target(tmp_path, target, expected):
    ours = [
        "arm; platform_machine == 'aarch64'",
        "new; python_version >= '3.16'",
        "old; python_full_version < '3.16'",
        "windows; sys_platform == 'win32'",
        "tools; extra == 'dev'",
    ]
    index = {line.partition(";")[0]: [] for line in ours}
    assert gathered(tmp_path, bundler.Target(*target), ours, index) == expected


def test_an_extra_that_is_asked_for_late_is_followed(tmp_path):
    index = {"kit": ["blas; extra == 'blas'", "deep"], "deep": ["kit[blas]"], "blas": []}
    assert gathered(tmp_path, HERE, ["kit"], index) == set(index)


@pytest.mark.parametrize(
    ("wanted", "message"), [("other", "no version for other"), ("kit>=2", "kit>=2 is needed")]
)
def test_a_missing_or_unsuitable_pin_is_named(tmp_path, wanted, message):
    with pytest.raises(bundler.BundleError, match=message):
        gathered(tmp_path, HERE, [wanted], {"kit": []})


def test_everything_that_the_program_needs_is_pinned(tmp_path):
    pins = bundler.read_pins(PROJECT / "constraints.txt")
    index = {
        bundler.canonicalize_name(each.name): each.requires or []
        for each in metadata.distributions()
    }
    assert "torch" in gathered(tmp_path, HERE, index["edge-agent"], index, pins)


@pytest.fixture
def bundle(tmp_path):
    """A real bundle of a tiny program, with the pip that came with this Python."""
    pip = next(Path(pytest.importorskip("ensurepip").__file__).parent.glob("*/pip-*.whl"), None)
    if pip is None:
        pytest.skip("this Python carries no pip wheel")
    folder = tmp_path / "a bundle"
    (folder / "wheels").mkdir(parents=True)
    files = {
        "tiny.py": "def main(): print('tiny ran')",
        "{}/entry_points.txt": "[console_scripts]\nedge-agent = tiny:main\n",
    }
    wheels = [
        make_wheel(folder / "wheels", "edge-agent", files=files),
        bundler.Wheel.at(Path(shutil.copy(pip, folder / "wheels"))),
    ]
    bundler.finish(folder, wheels, HERE)
    return folder


def install(bundle, *options):
    venv = bundle.parent / "venv"
    return run("sh", bundle / "install.sh", "--venv", venv, "--python", sys.executable, *options)


def test_a_bundle_installs_and_will_not_overwrite(bundle, tmp_path):
    done = install(bundle)
    assert done.returncode == 0, done.stderr
    assert "exists already" in install(bundle).stderr
    assert run(tmp_path / "venv" / "bin" / "edge-agent").stdout == "tiny ran\n"


def test_a_damaged_bundle_is_refused(bundle, tmp_path):
    (bundle / "configs" / "edge-agent.service").write_text("")
    done = install(bundle)
    assert done.returncode == 2
    assert "edge-agent.service" in done.stderr
    assert not (tmp_path / "venv").exists()


def test_pip_refuses_another_wheel_and_nothing_is_left(bundle, tmp_path):
    make_wheel(bundle / "wheels", "edge-agent")
    sums = bundle / "SHA256SUMS"
    sums.write_text(
        "".join(line for line in sums.read_text().splitlines(True) if ".whl" not in line)
    )
    assert "DO NOT MATCH THE HASHES" in install(bundle).stderr
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize(
    ("target", "message"), [(f"riscv64 {HERE.python}", "riscv64"), (f"{HERE.arch} 3.4", "3.4")]
)
def test_a_bundle_for_another_machine_is_refused(bundle, target, message):
    (bundle / "TARGET").write_text(f"{target}\n")
    (bundle / "SHA256SUMS").write_text(f"{bundler.sha256(bundle / 'TARGET')}  TARGET\n")
    done = install(bundle)
    assert done.returncode == 2
    assert message in done.stderr
