"""The libraries that a bare CUDA image lacks, in a folder for each group of tools that can share them.

The image is taken to have torch 2.11 with Triton, transformers 5.17, the scientific stack and pytest.
"""

import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

PROJECT = Path(__file__).parents[2]
KIT = Path(".gpu")  # within the project: the packed libraries and data, and by default the results

# A name without a version has the version in constraints.txt.
_GROUPS = {
    "common": """
        accelerate annotated-types bitsandbytes chardet datasets defusedxml dill docopt et_xmlfile multiprocess nltk
        num2words nvidia-ml-py openpyxl peft pydantic pydantic_core rouge_score typing-inspection
    """,
    "current": """
        click deepspeed hjson httpcore2 httpx2 huggingface_hub kernels liger-kernel tomlkit transformers trl
        truststore
    """,
    # Unsloth accepts no newer TRL, datasets or transformers than these and the image's.
    "unsloth": """
        unsloth==2026.10.9 unsloth_zoo==2026.12.13 trl==1.15.0 datasets==4.3.0 cut_cross_entropy==25.1.1
        docstring_parser==0.18.0 msgspec==0.23.0 structlog==26.1.0 typeguard==4.8.0 tyro==1.0.17
    """,
    "mixers": "fla-core==0.6.2",
}
_WITHOUT_WHEELS = ("deepspeed", "docopt", "rouge_score")  # pure Python, so a wheel that is built here runs anywhere
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def library_folders(tool: str, needs_mixer_kernels: bool) -> list[Path]:
    """Returns the packed folders that go on a tool's path. Outside an archive there are none.

    A peer also gets the stand-in for flash-attn, unless the package itself is installed.
    """
    groups = ["unsloth" if tool == "unsloth" else "current", "common"]
    if needs_mixer_kernels:
        groups.append("mixers")
    folders = [PROJECT / KIT / "libraries" / group for group in groups]
    if tool != "ftcli" and find_spec("flash_attn") is None:
        folders.append(Path(__file__).with_name("flash_stand_in"))
    return [folder for folder in folders if folder.is_dir()]


def gather(folder: Path, python: str, cuda: str) -> None:
    """Installs each group into a subfolder, for a machine with these versions of Python and CUDA."""
    constraints = f"--constraint={PROJECT / 'constraints.txt'}"
    with tempfile.TemporaryDirectory() as wheels:
        _pip("wheel", constraints, f"--wheel-dir={wheels}", *_WITHOUT_WHEELS)
        options = [f"--find-links={wheels}", "--no-compile", "--only-binary=:all:", f"--python-version={python}"]
        options += [f"--platform={platform}" for platform in _PLATFORMS]
        for group, packages in _GROUPS.items():
            pins = [] if group == "unsloth" else [constraints]
            _pip("install", *options, *pins, f"--target={folder / group}", *packages.split())

    # bitsandbytes has a large library for each version of CUDA and ROCm, and Unsloth has a web application.
    for library in folder.glob("common/bitsandbytes/*.so"):
        if not library.stem.endswith(("_cpu", f"_cuda{cuda.replace('.', '')}")):
            library.unlink()
    for unused in [folder / "unsloth/studio", *folder.glob("*/bin")]:
        shutil.rmtree(unused)


def _pip(verb: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", verb, "--quiet", "--no-deps", *arguments], check=True)
