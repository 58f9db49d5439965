"""Running the CUDA path on a CPU build of torch. Each module with a main needs a process that `run` has started."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def build_stub(folder):
    torch = Path(find_spec("torch").origin).parent
    library = folder / "stub.so"
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
    subprocess.run(["g++", HERE / "stub.cpp", *options, "-lc10", "-o", library], check=True)
    return library


def run(stub, module, cases, folder):
    """Gives the module's main its cases, and returns what that made of each."""
    (folder / "cases.json").write_text(json.dumps(cases))
    environment = os.environ | {"LD_PRELOAD": str(stub), "PYTHONPATH": str(HERE.parent)}
    command = [sys.executable, "-m", f"fake_cuda.{module}"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


def serve(handle):
    """The other end of `run`."""
    cases = json.loads(Path("cases.json").read_text())
    Path("results.json").write_text(json.dumps({name: handle(**case) for name, case in cases.items()}))
