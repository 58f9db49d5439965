"""llama.cpp's own converter, quantiser and server."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ftcli.errors import InputError, closest, listing
from ftcli.processes import LOOPBACK, free_port
from ftcli.serving.programs import Server, run_tool, serving
from ftcli.serving.requests import Request

CONVERTER = "convert_hf_to_gguf.py"
LORA_CONVERTER = "convert_lora_to_gguf.py"
QUANTISER = "llama-quantize"
SERVER = "llama-server"
_WHERE_FROM = {
    ".py": "Run git clone https://github.com/ggml-org/llama.cpp, and pass that folder as --llama-cpp.",
    "": "Install llama.cpp with conda-forge or Homebrew, or build it and pass --llama-cpp FOLDER.",
}
_NEWER = "A newer llama.cpp may know this model. Otherwise serve --format transformers."
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_NEED_AN_IMPORTANCE_MATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")


@dataclass(frozen=True)
class LlamaCpp:
    """Its programs, which are looked for in a folder and then on PATH."""

    folder: Path | None = None  # its source, its build or its installation

    def find(self, name: str) -> Path | None:
        own = [self.folder / inner for inner in ("", "bin", "build/bin")] if self.folder else []
        places = ((place / name).absolute() for place in (*own, *map(Path, os.get_exec_path())))
        return next((path for path in places if path.is_file()), None)

    def require(self, name: str) -> Path:
        """Or says how to get it."""
        if self.folder and not self.folder.is_dir():
            raise InputError(f"--llama-cpp: {self.folder} is not a folder.\n  Give that of llama.cpp's source.")
        if not (path := self.find(name)):
            where = f"in {self.folder} or on PATH" if self.folder else "on PATH"
            raise InputError(f"llama.cpp's {name} is not {where}.\n  {_WHERE_FROM[Path(name).suffix]}")
        if path.suffix == ".py" and not find_spec("sentencepiece"):
            raise InputError("llama.cpp's converter needs sentencepiece.\n  Run pip install sentencepiece.")
        return path

    def require_quantization(self, kind: str) -> None:
        """Raises unless this release has that kind, in lower case, and can make it from the weights alone."""
        usage = subprocess.run([self.require(QUANTISER), "--help"], capture_output=True, text=True, check=False)
        known = [name.lower() for name in re.findall(r"^\s*\d+\s+or\s+(\w+)", usage.stdout, re.MULTILINE)]
        if kind in _NEED_AN_IMPORTANCE_MATRIX:
            fix = f"Export without --quantize, then run llama-imatrix and {QUANTISER} on that file."
            raise InputError(f"--quantize: {kind} needs an importance matrix.\n  {fix}")
        if known and kind not in known:
            fix = f"Did you mean {near}?" if (near := closest(kind, known)) else "Write q8_0, q6_k, q5_k_m or q4_k_m."
            raise InputError(f"--quantize: llama.cpp has no {kind}.\n  {fix}")

    def require_architecture(self, names: Sequence[str], work: Path) -> None:
        """Raises unless the converter knows one of these classes."""
        known = re.findall(r"\w+", self._run_script(CONVERTER, ["--print-supported-models"], work))
        if names and not set(names) & set(known):
            raise InputError(f"llama.cpp has no converter for {listing(names)}.\n  {_NEWER}")

    def convert(self, model: Path, file: Path, dtype: str, name: str, work: Path) -> None:
        """A transformers folder to a GGUF file. `dtype` is fp32, bf16 or fp16, and `name` is what the file calls it."""
        self._run_script(CONVERTER, [model, "--outfile", file, *_outtype(dtype), f"--model-name={name}"], work)

    def convert_adapter(self, adapter: Path, base: Path, file: Path, dtype: str, work: Path) -> None:
        """A peft folder to a GGUF file. Of `base`, only the config is read."""
        self._run_script(LORA_CONVERTER, [adapter, "--base", base, "--outfile", file, *_outtype(dtype)], work)

    def quantise(self, source: Path, file: Path, kind: str | None, settings: Sequence[str], work: Path) -> None:
        """Without a kind the weights are only copied. `settings` are those of `token_settings`."""
        flags = [word for setting in settings for word in ("--override-kv", setting)]
        command = [str(word) for word in (self.require(QUANTISER), *flags, source, file, kind or "COPY")]
        run_tool(QUANTISER, command, work, "Choose another --quantize, or a llama.cpp as new as its converter.")

    def _run_script(self, script: str, arguments: Sequence[str | Path], work: Path) -> str:
        return run_tool(script, [sys.executable, self.require(script), *arguments], work, _NEWER, _OFFLINE)

    @contextmanager
    def serve(self, arguments: Sequence[str], work: Path) -> Iterator["LlamaServer"]:
        """On loopback, and for one client."""
        port = free_port()
        command = [str(self.require(SERVER)), *arguments, "--host", LOOPBACK, "--port", str(port), "--parallel", "1"]
        with serving(Server(SERVER, port), command, "/health", work, {"LLAMA_OFFLINE": "1"}) as server:
            yield LlamaServer(server)


def _outtype(dtype: str) -> list[str]:
    return ["--outtype", dtype.replace("fp", "f")]


def token_settings(other_stops: Sequence[int], add_bos: bool | None) -> list[str]:
    """What the converter cannot read from a folder. It takes one EOS, and a GGUF has room for two more stops."""
    places = zip(("eot", "eom"), other_stops, strict=False)
    settings = [f"tokenizer.ggml.{place}_token_id=int:{token}" for place, token in places]
    return settings if add_bos is None else [*settings, f"tokenizer.ggml.add_bos_token=bool:{str(add_bos).lower()}"]


@dataclass(frozen=True)
class LlamaServer:
    """What a running llama-server makes of a prompt."""

    server: Server

    def tokens(self, request: Request, is_chat: bool) -> list[int]:
        """Those that it would give the model."""
        text = self.server.ask("/apply-template", request.for_openai())["prompt"] if is_chat else request.text
        return list(self.server.ask("/tokenize", {"content": text, "add_special": True})["tokens"])

    def stops(self, prompt: Sequence[int], most: int, forced: int | None = None) -> bool:
        """Whether a greedy answer ends by itself within `most` tokens; or whether one of `forced` tokens does."""
        body = {"prompt": list(prompt), "n_predict": most, "temperature": 0}
        bias = {} if forced is None else {"logit_bias": [[forced, 1e4]]}
        return bool(self.server.ask("/completion", body | bias)["stop_type"] == "eos")

    def likeliest(self, prompt: Sequence[int], count: int, harmless: int) -> dict[int, float]:
        """The log-probabilities of the likeliest next tokens.

        It reports them only with a token that is whole text, so it is made to draw the `harmless` one.
        """
        body = {"prompt": list(prompt), "n_predict": 1, "temperature": 0, "logit_bias": [[harmless, 1e4]]}
        (drawn,) = self.server.ask("/completion", body | {"n_probs": count})["completion_probabilities"]
        return {token["id"]: token["logprob"] for token in drawn["top_logprobs"]}
