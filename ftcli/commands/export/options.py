"""Holds the flags of an export, and checks that a run can meet them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from ftcli.commands.export.merging import Merge
from ftcli.commands.model_source import ModelSource
from ftcli.commands.saved_run import SavedRun
from ftcli.errors import InputError
from ftcli.model.compressed import require_library
from ftcli.recipe.trainers import Precision, SaveType, ServedFormat
from ftcli.recipe.values import Size

_SCORED_ROWS = 200


class Format(StrEnum):
    """This is the kind of export that --format chooses."""

    TRANSFORMERS = "transformers"
    GGUF = "gguf"
    OLLAMA = "ollama"


@dataclass(frozen=True)
class Options:
    """These are the flags of `ftcli export`, as they were given."""

    format: str = Format.TRANSFORMERS
    dtype: str = Precision.AUTO
    quantize: str | None = None
    adapter_only: bool = False
    bake_prompt: bool = False
    shard_size: str | None = None
    llama_cpp: Path | None = None
    check: bool = True  # in the programs that will serve it
    download_converter: bool = False
    score_rows: int | None = None  # on which a quantised or merged export is compared with its run
    merge: Merge | None = None
    confirm: Callable[[str], bool] | None = None  # asks the user a question

    @property
    def is_gguf(self) -> bool:
        return self.format != Format.TRANSFORMERS

    @property
    def is_ollama(self) -> bool:
        return self.format == Format.OLLAMA

    @property
    def compressed_as(self) -> ServedFormat | None:
        """Returns the format of compressed-tensors that the folder's weights are stored in, if there is any."""
        return ServedFormat(self.quantize) if self.quantize and not self.is_gguf else None

    @property
    def rows_to_score(self) -> int:
        """Returns the most evaluation rows to score the export on. It is 0 unless the export differs from the run."""
        if not (self.check and (self.quantize or self.merge)):
            return 0
        return _SCORED_ROWS if self.score_rows is None else self.score_rows

    def for_run(self, run: SavedRun) -> "Options":
        """Returns the flags with --quantize in lower case. By default it is the format that the run was trained for."""
        served = run.recipe.trainer.quantize_for
        if not self.quantize and served and served.is_gguf == self.is_gguf and not self.adapter_only:
            return replace(self, quantize=served.value)
        return replace(self, quantize=self.quantize and self.quantize.lower())

    def require_possible(self, run: SavedRun) -> None:
        """Raises for a flag that is misspelt, that would have no effect, or that this run cannot meet."""
        for flag, value, known in (("--format", self.format, Format), ("--dtype", self.dtype, get_args(SaveType))):
            if value not in list(known):
                raise InputError(f"{flag}: there is no {value}.\n  Write one of {', '.join(known)}.")
        try:
            TypeAdapter(Size | None).validate_python(self.shard_size)
        except ValidationError:
            raise InputError(f"--shard-size: {self.shard_size} is not a size.\n  Write one such as 500MB.") from None
        self._require_quantisable(run)
        for_gguf = {
            "--llama-cpp": self.llama_cpp,
            "--download-converter": self.download_converter,
        }
        for flag, given in for_gguf.items():
            if given and not self.is_gguf:
                raise InputError(f"{flag} is for GGUF files.\n  Add --format gguf or --format ollama.")
        if self.shard_size and (self.is_gguf or self.adapter_only):
            raise InputError("--shard-size: this export is one file.\n  Leave the flag out.")
        if run.scores and (self.is_gguf or self.adapter_only):
            raise InputError(
                "A reward model can only be exported as a whole model for transformers.\n  Leave the flag out."
            )
        if run.has_head:
            unfit = {"--adapter-only": self.adapter_only, "--bake-prompt": self.bake_prompt, "--format": self.is_ollama}
            for flag in filter(unfit.get, unfit):
                fix = "Write gguf or transformers." if flag == "--format" else "Leave the flag out."
                raise InputError(f"{flag}: {run.kind} is exported whole, with no chat template.\n  {fix}")
        if run.has_images and self.is_gguf:
            cause = f"--format {self.format}: this run takes images, and the file would have no vision tower."
            raise InputError(f"{cause}\n  Leave the flag out, and serve the export with transformers or vLLM.")
        if self.adapter_only and not run.recipe.adapter:
            raise InputError("--adapter-only: this run trained every weight, and has no adapter.\n  Leave it out.")
        if self.adapter_only and (self.quantize or self.is_ollama):
            flag = "--quantize" if self.quantize else "--format ollama"
            raise InputError(f"--adapter-only: {flag} needs the whole model.\n  Leave one of them out.")
        if self.adapter_only and self.merge:
            raise InputError("--adapter-only: a merge of adapters is a whole model.\n  Leave the flag out.")
        if self.score_rows is not None and (self.score_rows < 0 or not (self.check and (self.quantize or self.merge))):
            cause = (
                "--score-rows must be 0 or more. It needs a quantised or merged export, and cannot be used with "
                "--no-check."
            )
            raise InputError(f"{cause}\n  Leave the flag out.")

    def _require_quantisable(self, run: SavedRun) -> None:
        served = run.recipe.trainer.quantize_for
        for_vllm = self.quantize in (ServedFormat.INT4, ServedFormat.FP8)
        if self.quantize and not self.is_gguf and not for_vllm:
            cause = f"--quantize: {self.quantize} is not for a transformers folder."
            raise InputError(f"{cause}\n  Write int4 or fp8, or add --format gguf or --format ollama.")
        if for_vllm and self.is_gguf:
            raise InputError(f"--quantize: {self.quantize} is for vLLM.\n  Leave --format out, or write q4_0 or q8_0.")
        if for_vllm and not run.recipe.trainer.generates:
            raise InputError(f"--quantize: {self.quantize} is for models that write text.\n  Leave the flag out.")
        if for_vllm:
            require_library(f"--quantize {self.quantize}")
        if served and self.adapter_only:
            cause = f"--adapter-only: this adapter was trained for {served}, which rounds it together with the base."
            raise InputError(f"{cause}\n  Leave the flag out.")
        if served and served == self.quantize and self.is_gguf and self.dtype not in (Precision.AUTO, Precision.FP32):
            raise InputError(f"--dtype: {self.dtype} would change the weights' exact {served} values.\n  Leave it out.")


def name_of(run: ModelSource) -> str:
    """Returns the name of the run's folder, in the characters that a file, Ollama and vLLM all take."""
    folder = run.checkpoint.absolute().parent.parent if run.checkpoint else Path(run.name)
    return re.sub(r"[^a-z0-9_.]+", "-", folder.resolve().name.lower()).strip("-_.")[:64] or "model"


def quoted(value: object) -> str:
    """Returns a value as JSON for a message, so that every space and line break can be seen."""
    return json.dumps(value, ensure_ascii=False)
