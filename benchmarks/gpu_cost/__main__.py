"""Prints the table. It runs itself again with a stub that lets a CPU build of torch make fake CUDA tensors."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_cost.passes import MODELS, TOOLS, trace
from benchmarks.gpu_cost.prices import BASE, KINDS
from tests.fake_cuda import build_stub, cards


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_cost", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--code", type=Path, help="a folder to write Inductor's code to")
    asked = parser.parse_args()
    if "stub.so" not in os.environ.get("LD_PRELOAD", ""):
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"LD_PRELOAD": str(build_stub(Path(folder)))}
            sys.exit(
                subprocess.run([sys.executable, "-m", str(__package__), *sys.argv[1:]], env=environment).returncode
            )

    cards.pretend_for_inductor(90)
    print("A model, not a measurement. Attention's own kernels are left out.\n")
    head = ["Model", "Tool", "Kernels", "Moved, GB", *(f"{kind}, ms" for kind in KINDS), "Base share", "Kept, GB"]
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for family, tool in ((family, tool) for family in asked.only for tool in asked.tools):
        cost, kept, sources = trace(family, tool)
        cells = [family, tool, f"{cost.kernels:,}", f"{cost.bytes / 1e9:,.0f}"]
        cells += [f"{1e3 * cost.seconds[kind]:.0f}" for kind in KINDS]
        cells += [f"{cost.seconds[BASE] / cost.seconds.total():.1%}", f"{kept / 1e9:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        for index, source in enumerate(sources if asked.code else ()):
            asked.code.mkdir(exist_ok=True)
            (asked.code / f"{family}_{index}.py").write_text(source)


if __name__ == "__main__":
    main()
