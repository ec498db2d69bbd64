"""Build a folder that installs edge-agent on a machine with no network and no compiler.

pip's --platform and --python-version choose wheels, but pip still judges environment markers by
the machine that it runs on. So pip only fetches here, and this script follows the dependencies.
"""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

PROJECT = Path(__file__).resolve().parents[1]
# The oldest glibc that torch has wheels for is 2.28.
GLIBC_MINOR = 28

Fetch = Callable[[list[str]], Iterable[Path]]


class BundleError(Exception):
    pass


@dataclass(frozen=True)
class Target:
    arch: str
    python: str

    def markers(self, extra: str) -> dict[str, str]:
        return {
            "extra": extra,
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.0",
            "os_name": "posix",
            "platform_machine": self.arch,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "linux",
        }

    def pip_options(self) -> list[str]:
        """pip does not take one manylinux_2_N to imply the older ones."""
        systems = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)]
        platforms = [f"--platform={system}_{self.arch}" for system in [*systems, "manylinux2014"]]
        return ["--implementation=cp", f"--python-version={self.python}", *platforms]


@dataclass(frozen=True)
class Wheel:
    path: Path
    name: str
    version: Version

    @classmethod
    def at(cls, path: Path) -> Wheel:
        name, version, _, _ = parse_wheel_filename(path.name)
        return cls(path, name, version)

    def needs(self, target: Target, extra: str) -> list[Requirement]:
        with zipfile.ZipFile(self.path) as archive:
            [folder] = (
                top for top in zipfile.Path(archive).iterdir() if top.suffix == ".dist-info"
            )
            metadata = BytesHeaderParser().parsebytes((folder / "METADATA").read_bytes())
        listed = map(Requirement, metadata.get_all("Requires-Dist", []))
        return [
            one for one in listed if not one.marker or one.marker.evaluate(target.markers(extra))
        ]


def read_pins(path: Path) -> dict[str, str]:
    lines = (line.partition("#")[0].strip() for line in path.read_text().splitlines())
    return {canonicalize_name(Requirement(line).name): line for line in lines if line}


def gather(ours: Wheel, target: Target, pins: dict[str, str], fetch: Fetch) -> list[Wheel]:
    """Our wheel, pip, and all that they need on the target, at the pinned versions."""
    wheels = {ours.name: ours}
    followed: set[tuple[str, str]] = set()
    wanted = [Requirement(ours.name), Requirement("pip")]
    while wanted:
        missing = {canonicalize_name(one.name) for one in wanted} - wheels.keys()
        if unpinned := missing - pins.keys():
            raise BundleError(f"constraints.txt has no version for {', '.join(sorted(unpinned))}")
        for wheel in map(Wheel.at, fetch([pins[name] for name in sorted(missing)])):
            wheels[wheel.name] = wheel
        further = []
        for one in wanted:
            wheel = wheels[canonicalize_name(one.name)]
            if not one.specifier.contains(wheel.version, prereleases=True):
                raise BundleError(f"{one} is needed, and constraints.txt pins {wheel.version}")
            for extra in ("", *one.extras):
                if (wheel.name, extra) not in followed:
                    followed.add((wheel.name, extra))
                    further += wheel.needs(target, extra)
        wanted = further
    return [wheels[name] for name in sorted(wheels)]


def pip(*arguments: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "pip", "--quiet", *arguments], stderr=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise BundleError(f"pip {arguments[0]} failed:\n{done.stderr.strip()}")


def downloader(target: Target, folder: Path, torch_index: str | None) -> Fetch:
    options = ["--no-deps", "--only-binary=:all:", f"--dest={folder}", *target.pip_options()]

    def fetch(pins: list[str]) -> Iterable[Path]:
        # A torch index holds copies of other packages too, which should not be preferred.
        torch = [pin for pin in pins if torch_index and Requirement(pin).name == "torch"]
        others = [pin for pin in pins if pin not in torch]
        for chosen, source in ((torch, [f"--index-url={torch_index}"]), (others, [])):
            if chosen:
                print(f"Fetching {len(chosen)}: {', '.join(chosen[:3])} ...", flush=True)
                pip("download", *options, *source, *chosen)
        return folder.glob("*.whl")

    return fetch


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def finish(folder: Path, wheels: list[Wheel], target: Target) -> None:
    """Put the installer, the configs and the hashes beside the wheels."""
    shutil.copytree(
        PROJECT / "configs", folder / "configs", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("packaging/install.sh", "packaging/edge-agent", "docs/install.md"):
        shutil.copy(PROJECT / name, folder)
    (folder / "TARGET").write_text(f"{target.arch} {target.python}\n")
    (folder / "requirements.txt").write_text(
        "".join(f"{one.name}=={one.version} --hash=sha256:{sha256(one.path)}\n" for one in wheels)
    )
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    (folder / "SHA256SUMS").write_text(
        "".join(f"{sha256(path)}  {path.relative_to(folder)}\n" for path in files)
    )


def build(target: Target, out: Path, torch_index: str | None) -> None:
    """An earlier bundle is replaced only by a whole one."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        draft = Path(scratch) / "bundle"
        pip("wheel", "--no-deps", f"--wheel-dir={draft / 'wheels'}", PROJECT)
        [ours] = map(Wheel.at, draft.glob("wheels/*.whl"))
        fetch = downloader(target, draft / "wheels", torch_index)
        wheels = gather(ours, target, read_pins(PROJECT / "constraints.txt"), fetch)
        finish(draft, wheels, target)
        bundle = out / f"edge-agent-{ours.version}-{target.arch}-py{target.python}"
        if bundle.exists():
            shutil.rmtree(bundle)
        draft.rename(bundle)
    size = sum(wheel.path.stat().st_size for wheel in map(Wheel.at, bundle.glob("wheels/*")))
    print(f"{bundle}: {len(wheels)} wheels, {size / 1e6:,.0f} MB")
    print(f"SHA256SUMS has the hash {sha256(bundle / 'SHA256SUMS')}")
    if any(wheel.name.startswith("nvidia-") for wheel in wheels):
        print(
            "It holds torch's CUDA build. For the CPU build, set TORCH_INDEX: see docs/install.md."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Build an offline installation bundle.")
    parser.add_argument("--arch", required=True, choices=["x86_64", "aarch64"])
    parser.add_argument("--python", required=True, metavar="3.N")
    parser.add_argument("--out", type=Path, default=Path("dist"))
    parser.add_argument("--torch-index", metavar="URL", help="where to get torch")
    arguments = parser.parse_args()
    try:
        build(Target(arguments.arch, arguments.python), arguments.out, arguments.torch_index)
    except BundleError as error:
        sys.exit(f"bundle: {error}")


if __name__ == "__main__":
    main()
