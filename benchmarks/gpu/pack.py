"""Packs the project, the data and the missing libraries into one archive, for a GPU machine with no network."""

import argparse
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.gpu.cases import SOURCES
from benchmarks.gpu.libraries import KIT, PROJECT, gather

_ROOT = Path("ftcli-gpu")
_MOST_MIB = 48


def require_sources(data: Path) -> None:
    """Exits unless the data folder has every file that the benchmark reads."""
    missing = [source for source in SOURCES if not (data / source).is_file()]
    if missing:
        sys.exit(f"{data} lacks {', '.join(missing)}.\n  docs/results/gpu-benchmark.md says what each file holds.")


def project_files() -> list[str]:
    """Returns the working tree's files that git does not ignore, so that an uncommitted fix is packed too."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"]
    command += ["ftcli", "benchmarks", "tests", "recipes", "docs", "pyproject.toml", ":!tests/stored"]
    listed = subprocess.run(command, cwd=PROJECT, check=True, capture_output=True, text=True).stdout
    return [name for name in listed.split("\0") if (PROJECT / name).is_file()]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.pack", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(SOURCES)}")
    parser.add_argument("--output", type=Path, default=KIT / f"{_ROOT}.tar.xz", help="default: %(default)s")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version; default: %(default)s")
    parser.add_argument("--cuda", default="13.0", help="the version that its torch is built for; default: %(default)s")
    asked = parser.parse_args()
    require_sources(asked.data)

    asked.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as libraries:
        gather(Path(libraries), asked.python, asked.cuda)
        with tarfile.open(asked.output, "w:xz", preset=2, dereference=True) as archive:
            for name in project_files():
                archive.add(PROJECT / name, _ROOT / name)
            for source in SOURCES:
                archive.add(asked.data / source, _ROOT / KIT / "data" / source)
            archive.add(libraries, _ROOT / KIT / "libraries")

    size = asked.output.stat().st_size / 2**20
    if size >= _MOST_MIB:
        sys.exit(f"{asked.output} has {size:.1f} MiB, which is over {_MOST_MIB}.\n  Trim benchmarks/gpu/libraries.py.")
    print(f"Wrote {asked.output} ({size:.1f} MiB). On the GPU machine:")
    print(f"  tar -xf {asked.output.name} && cd {_ROOT} && python -m benchmarks.gpu")


if __name__ == "__main__":
    main()
