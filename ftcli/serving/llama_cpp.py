"""Runs llama.cpp's converter, quantiser and server."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.errors import InputError, did_you_mean, listing
from ftcli.processes import LOOPBACK, free_port
from ftcli.serving.programs import Command, Server, run_tool, serving
from ftcli.serving.requests import Answer, Request

CONVERTER = "convert_hf_to_gguf.py"
LORA_CONVERTER = "convert_lora_to_gguf.py"
QUANTISER = "llama-quantize"
IMPORTANCE = "llama-imatrix"
SERVER = "llama-server"
_RUN_CONVERTER = Path(__file__).with_name("run_converter.py")
_NEWER = "A newer llama.cpp may know this model. Otherwise serve --format transformers."
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_NEED_AN_IMPORTANCE_MATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")


def searches(kind: str) -> bool:
    """Returns whether a GGUF type searches for its scales, which an importance matrix then guides."""
    return kind.startswith("iq") or "_k" in kind


def needs_importance(kind: str) -> bool:
    """Returns whether llama-quantize refuses to make this type without an importance matrix."""
    return kind in _NEED_AN_IMPORTANCE_MATRIX


class Metadata(NamedTuple):
    """This is what a GGUF file gets in place of the converter's guesses."""

    values: dict[str, Any]
    visible_ids: list[int]  # special tokens that a server must show in an answer
    exact_type: str | None = None  # q4_0 or q8_0, for weights that are rounded to it already

    def as_overrides(self) -> str:
        """Returns the numbers and switches among the values, as llama-server's --override-kv takes them."""
        scalars = {key: value for key, value in self.values.items() if isinstance(value, int)}
        return ",".join(f"{key}={type(value).__name__}:{json.dumps(value)}" for key, value in scalars.items())


NO_METADATA = Metadata({}, [])


@dataclass(frozen=True)
class LlamaCpp:
    """This finds and runs llama.cpp's programs, which are looked for in these folders and then on PATH."""

    folder: Path | None = None  # its source, its build or its installation
    converters: Path | None = None  # ftcli's pinned copy

    @property
    def searched(self) -> str:
        """Returns where programs are looked for, in words for a message."""
        return f"in {self.folder} or on PATH" if self.folder else "on PATH"

    def find(self, name: str) -> Path | None:
        """Returns the path of one of llama.cpp's programs, or None if it is not installed."""
        places = []
        if self.converters:
            places.append(self.converters)
        if self.folder:
            places += [self.folder, self.folder / "bin", self.folder / "build/bin"]
        places += map(Path, os.get_exec_path())
        paths = ((place / name).absolute() for place in places)
        return next((path for path in paths if path.is_file()), None)

    def require(self, name: str) -> Path:
        """Returns a program's path, or raises with how to get it."""
        path = self.find(name)
        if path:
            return path
        fix = "Install llama.cpp with conda-forge or Homebrew, or build it and pass --llama-cpp FOLDER."
        if name.endswith(".py"):
            fix = "Pass --download-converter."
        raise InputError(f"llama.cpp's {name} is not {self.searched}.\n  {fix}")

    def require_usable(self) -> None:
        """Raises if the folder or the converter's packages are missing."""
        if self.folder and not self.folder.is_dir():
            raise InputError(f"--llama-cpp: {self.folder} is not a folder.\n  Give that of llama.cpp's source.")
        if not (find_spec("sentencepiece") and find_spec("google") and find_spec("google.protobuf")):
            fix = "Run pip install sentencepiece protobuf."
            raise InputError(f"llama.cpp's converter needs sentencepiece and protobuf.\n  {fix}")

    def require_quantization(self, kind: str) -> None:
        """Raises unless llama-quantize has this `kind`, given in lower case."""
        usage = subprocess.run([self.require(QUANTISER), "--help"], capture_output=True, text=True, check=False)
        known = [name.lower() for name in re.findall(r"^\s*\d+\s+or\s+(\w+)", usage.stdout, re.MULTILINE)]
        if known and kind not in known:
            fix = did_you_mean(kind, known) or "Write q8_0, q6_k, q5_k_m or q4_k_m."
            raise InputError(f"--quantize: llama.cpp has no {kind}.\n  {fix}")

    def require_architecture(self, names: Sequence[str], work: Path) -> None:
        """Raises unless the converter knows one of these model classes."""
        known = re.findall(r"\w+", self._run_script(CONVERTER, ["--print-supported-models"], work))
        if names and set(names).isdisjoint(known):
            raise InputError(f"llama.cpp has no converter for {listing(names)}.\n  {_NEWER}")

    def convert(self, model: Path, file: Path, dtype: str, name: str, work: Path, metadata: Metadata) -> None:
        """Makes a GGUF file of a transformers folder. `dtype` is f32, bf16, f16 or auto."""
        self._run_script(
            CONVERTER, [model, "--outfile", file, "--outtype", dtype, f"--model-name={name}"], work, metadata
        )

    def convert_adapter(self, adapter: Path, base: Path, file: Path, dtype: str, work: Path) -> None:
        """Makes a GGUF file of a peft folder. Of `base`, only the config is read."""
        self._run_script(LORA_CONVERTER, [adapter, "--base", base, "--outfile", file, "--outtype", dtype], work)

    def measure_importance(self, model: Path, text: str, chunk: int, work: Path) -> str:
        """Runs a GGUF model on the text, `chunk` tokens at a time. Returns its importance matrix's name in `work`.

        The quantised file records this name and the text's, so neither has a path.
        """
        rows, matrix = "training-rows.txt", "importance.gguf"
        (work / rows).write_text(text, encoding="utf-8")
        flags = ["--ctx-size", str(chunk), "--parse-special", "--no-escape", "--no-ppl"]
        command: Command = [self.require(IMPORTANCE), "--model", model, "--file", rows, "--output", matrix, *flags]
        run_tool(IMPORTANCE, command, work, "Write q8_0 or q4_0, or use a llama.cpp as new as its converter.")
        return matrix

    def quantise(self, source: Path, file: Path, kind: str, importance: str | None, work: Path) -> None:
        """Writes a quantised copy of a GGUF file. `importance` names an importance matrix in `work`."""
        flags = ["--imatrix", importance] if importance else []
        fix = "Choose another --quantize, or a llama.cpp as new as its converter."
        run_tool(QUANTISER, [self.require(QUANTISER), *flags, source, file, kind], work, fix)

    def _run_script(self, script: str, arguments: Command, work: Path, metadata: Metadata = NO_METADATA) -> str:
        """Runs a converter through run_converter.py, and returns what it printed."""
        corrections = work / "corrections.json"
        corrections.write_text(json.dumps(metadata._asdict()), encoding="utf-8")
        # -P keeps this package's folder off the import path, where its requests.py would hide the library.
        command: Command = [sys.executable, "-P", _RUN_CONVERTER, corrections, self.require(script), *arguments]
        return run_tool(script, command, work, _NEWER, _OFFLINE)

    @contextmanager
    def serve(self, arguments: Sequence[str], work: Path) -> Iterator["LlamaServer"]:
        """Runs llama-server on loopback, for a single client, until the context ends."""
        port = free_port()
        command = [str(self.require(SERVER)), *arguments, "--host", LOOPBACK, "--port", str(port), "--parallel", "1"]
        with serving(Server(SERVER, port), command, "/health", work, {"LLAMA_OFFLINE": "1"}) as server:
            yield LlamaServer(server)


@dataclass(frozen=True)
class LlamaServer:
    """This asks a running llama-server what it makes of a prompt."""

    server: Server

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.server.port}/v1"

    def tokens(self, request: Request, is_chat: bool) -> list[int]:
        """Returns the token ids that the server would give the model for a request."""
        text = self.server.ask("/apply-template", request.for_openai())["prompt"] if is_chat else request.text
        return list(self.server.ask("/tokenize", {"content": text, "add_special": True})["tokens"])

    def output(self, texts: Sequence[str]) -> tuple[list[float], int]:
        """Returns a text's vector, or the score of a query with a passage; and the number of tokens that it made."""
        if len(texts) == 1:
            reply = self.server.ask("/v1/embeddings", {"input": texts[0]})
            values = reply["data"][0]["embedding"]
        else:
            reply = self.server.ask("/v1/rerank", {"query": texts[0], "documents": texts[1:]})
            values = [reply["results"][0]["relevance_score"]]
        return values, reply["usage"]["prompt_tokens"]

    def answer(self, request: Request, max_tokens: int) -> Answer:
        """Returns the greedy answer, as a client gets it."""
        body = request.for_openai() | {"temperature": 0, "max_tokens": max_tokens}
        reply = self.server.ask("/v1/chat/completions", body)
        (choice,) = reply["choices"]
        content = choice["message"].get("content") or ""
        reasoning = choice["message"].get("reasoning_content") or ""
        return Answer(content, reasoning, choice["finish_reason"] != "length", reply["usage"]["prompt_tokens"])

    def stops(self, prompt: list[int], max_tokens: int, forced: int | None = None) -> bool:
        """Returns whether a greedy answer ends by itself within `max_tokens`.

        With `forced`, the model is made to write that token, which shows whether the server stops at it.
        """
        return bool(self._complete(prompt, forced, n_predict=max_tokens)["stop_type"] == "eos")

    def likeliest(self, prompt: list[int], count: int, harmless: int) -> dict[int, float]:
        """Returns the log-probabilities of the `count` likeliest next tokens, by id.

        The server reports them only with a token that is whole text, so it is made to draw the `harmless` token.
        """
        (drawn,) = self._complete(prompt, harmless, n_predict=1, n_probs=count)["completion_probabilities"]
        return {token["id"]: token["logprob"] for token in drawn["top_logprobs"]}

    def _complete(self, prompt: list[int], forced: int | None, **options: Any) -> Any:
        if forced is not None:
            options["logit_bias"] = [[forced, 1e4]]
        return self.server.ask("/completion", {"prompt": prompt, "temperature": 0, **options})
