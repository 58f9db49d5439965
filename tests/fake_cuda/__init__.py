"""Running the CUDA path on a CPU build of torch. Each module with a main needs a process that `run` has started."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def build_stub(folder):
    """Compiles stub.so, which is to be preloaded, and device.so beside it."""
    torch = Path(find_spec("torch").origin).parent
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
    for name, libraries in {"stub": ["-lc10"], "device": ["-lc10", "-ltorch_cpu"]}.items():
        subprocess.run(["g++", HERE / f"{name}.cpp", *options, *libraries, "-o", folder / f"{name}.so"], check=True)
    return folder / "stub.so"


def environment(stub, gpus=0):
    """With `gpus`, every Python process has so many simulated GPUs, as its children do."""
    folders = [HERE / "startup"] * bool(gpus) + [HERE.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"LD_PRELOAD": str(stub), "PYTHONPATH": os.pathsep.join(map(str, folders)), "FAKE_GPUS": str(gpus)}
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR")
    }
    return inherited | variables


def run(stub, module, cases, folder):
    """Gives the module's main its cases, and returns what that made of each."""
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", f"fake_cuda.{module}"]
    variables = environment(stub) | {"TRITON_INTERPRET": str(int(module == "training"))}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


def serve(handle):
    """The other end of `run`."""
    cases = json.loads(Path("cases.json").read_text())
    Path("results.json").write_text(json.dumps({name: handle(**case) for name, case in cases.items()}))
