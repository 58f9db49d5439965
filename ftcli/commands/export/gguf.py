"""Converts a transformers or peft folder to the GGUF file that llama.cpp loads, and tries it in llama-server."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ftcli.commands.export import gguf_tokenizer
from ftcli.commands.export.importance import CHUNK
from ftcli.commands.export.options import Options, name_of
from ftcli.commands.export.proof import Prover
from ftcli.commands.export.weights import Saved
from ftcli.commands.model_source import Model
from ftcli.errors import InputError
from ftcli.model.carrying import base_file
from ftcli.model.positions import context_length
from ftcli.model.quantised import stored_as
from ftcli.observer import Observer
from ftcli.results import Proof
from ftcli.serving import converter
from ftcli.serving.llama_cpp import CONVERTER, NO_METADATA, SERVER, LlamaCpp, Metadata

_TEMPLATE = "chat_template.jinja"
_BASE = "BASE.gguf"  # stands for the user's file
_MIN_CONTEXT = 4096


def find_llama_cpp(options: Options, observer: Observer) -> LlamaCpp:
    """Returns llama.cpp's programs. It raises now for whatever is missing, and not after the model is merged."""
    tools = LlamaCpp(options.llama_cpp)
    tools.require_usable()
    if options.quantize:
        tools.require_quantization(options.quantize)
    if tools.find(CONVERTER) and not options.download_converter:
        return tools
    if not converter.is_cached():
        _require_consent(options, tools)
        observer.note(f"Downloading llama.cpp's converter ({converter.SIZE})")
        converter.download_to_cache()
    return LlamaCpp(options.llama_cpp, converter.cache_folder())


def _require_consent(options: Options, tools: LlamaCpp) -> None:
    question = f"Download llama.cpp's converter ({converter.SIZE}) from {converter.URL}, and run it?"
    if options.download_converter or (options.confirm and options.confirm(question)):
        return
    fix = f"Pass --download-converter to get it ({converter.SIZE}), or llama.cpp's source as --llama-cpp FOLDER."
    raise InputError(f"llama.cpp's {CONVERTER} is not {tools.searched}.\n  {fix}")


def context_of(model: Model) -> int:
    """Returns the context length to serve the model with: a power of two that holds the longest training row.

    A model's whole context can take more memory than its weights.
    """
    run = model.stored
    longest = run.state.train_facts.get("lengths", {}).get("max", 0) + run.recipe.trainer.longest_sample
    wanted = max(_MIN_CONTEXT, 1 << int(longest).bit_length())
    return min(wanted, context_length(model.base.text_config) or wanted)


@dataclass(frozen=True)
class GgufWriter:
    """Writes the export's GGUF file, and tries it in llama-server."""

    model: Model
    options: Options
    tools: LlamaCpp
    metadata: Metadata
    folder: Path
    work: Path  # for what is deleted afterwards
    observer: Observer

    def convert(self, source: Path, saved: Saved, calibration: str | None) -> str:
        """Converts the folder `source` to the export's GGUF file, and returns the file's name.

        A whole model's `source` is deleted as soon as it can be, to spare the disk. `calibration` is the text for an
        importance matrix, if the file is to have one.
        """
        options = self.options
        dtype = saved.dtype.replace("fp", "f")  # as llama.cpp spells it
        kind = options.quantize or dtype
        if options.adapter_only:
            kind = "lora"
        file = self.folder / f"{name_of(self.model.stored)}-{kind.upper()}.gguf"
        for path in source.iterdir():
            if path.name.startswith(("LICENSE", "NOTICE")):
                shutil.copyfile(path, self.folder / path.name)
        self.observer.note("Converting with llama.cpp")
        template = self._template(source)
        if options.adapter_only:
            self.tools.convert_adapter(source, self._base_folder, file, dtype, self.work)
            if template:
                (self.folder / _TEMPLATE).write_text(template, encoding="utf-8")
            return file.name

        gguf_tokenizer.write_sentencepiece_model(self.model, source)
        metadata = self.metadata
        if template:  # for some families, the converter would store a template from llama.cpp's source
            metadata = metadata._replace(values=metadata.values | {"tokenizer.chat_template": template})
        served = self.model.recipe.trainer.quantize_for
        is_on_grid = served is not None and served == options.quantize
        if is_on_grid:  # llama-quantize would give the embedding and the head types of its own choice
            metadata = metadata._replace(exact_type=options.quantize)
        unquantised = self.work / "unquantised.gguf" if options.quantize and not is_on_grid else file
        self.tools.convert(source, unquantised, dtype, self._name, self.work, metadata)
        shutil.rmtree(source)
        if options.quantize and not is_on_grid:
            importance = None
            if calibration:
                self.observer.note("Measuring which weights matter on the training rows")
                chunk = min(CHUNK, context_length(self.model.base.text_config) or CHUNK)
                importance = self.tools.measure_importance(unquantised, calibration, chunk, self.work)
            self.tools.quantise(unquantised, file, options.quantize, importance, self.work)
            unquantised.unlink()
        return file.name

    def _template(self, source: Path) -> str | None:
        """Returns the chat template in `source`, if there is any, as llama.cpp must have it."""
        if not (source / _TEMPLATE).is_file():
            return None
        template = (source / _TEMPLATE).read_text(encoding="utf-8")
        if gguf_tokenizer.missing_space(self.model):
            return '{{- " " }}' + template
        return template

    @property
    def _name(self) -> str:
        return gguf_tokenizer.name_in_file(self.model, name_of(self.model.stored))

    @property
    def _base_folder(self) -> Path:
        config = base_file(self.model.base.spec, "config.json")
        assert config is not None
        return config.parent

    def server_arguments(self, folder: Path, file: str, base: str = _BASE) -> list[str]:
        """Returns llama-server's arguments, for when the export is in `folder`."""
        usual = ["--ctx-size", str(context_of(self.model)), "--jinja"]
        if not self.options.adapter_only:
            return ["--model", str(folder / file), *usual]
        arguments = ["--model", base, "--lora", str(folder / file), *usual]
        if (self.folder / _TEMPLATE).is_file():
            arguments += ["--chat-template-file", str(folder / _TEMPLATE)]
        return [*arguments, "--override-kv", self.metadata.as_overrides()]

    def has_server(self) -> bool:
        """Returns whether llama-server is installed, and warns if it is not."""
        if not self.tools.find(SERVER):
            self.observer.warn(f"{SERVER} is not installed, so the file was not tried in it")
        return bool(self.tools.find(SERVER))

    def prove(self, prover: Prover, file: str, saved: Saved, score: Callable[[str], None]) -> list[Proof]:
        """Tries the file in llama-server, if that is installed, and then calls `score` with the server's URL.

        An adapter's base is converted for that.
        """
        if not self.has_server():
            return []
        base = self.work / "base.gguf"
        if self.options.adapter_only:
            if self.model.base.dequantised_from or stored_as(self.model.base.config):
                self.observer.warn(f"The base model is stored quantised, so the adapter was not tried in {SERVER}")
                return []
            self.tools.convert(self._base_folder, base, "auto", self._name, self.work, NO_METADATA)
        self.observer.note(f"Trying it in {SERVER}")
        with self.tools.serve(self.server_arguments(self.folder, file, str(base)), self.work) as server:
            proof = prover.in_llama_server(server, saved)
            score(server.url)
        return [proof]
