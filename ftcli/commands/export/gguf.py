"""From a transformers or peft folder to what llama.cpp and Ollama load, and the commands that serve it."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.commands.export.options import Options, name_of
from ftcli.commands.export.probes import Probe
from ftcli.commands.export.proof import Prover
from ftcli.commands.export.weights import Saved
from ftcli.commands.trained import Model
from ftcli.data.encode.chat_template import ASSISTANT
from ftcli.data.encode.rendering import Chat
from ftcli.model.carrying import base_file
from ftcli.model.positions import context_length
from ftcli.model.quantised import stored_as
from ftcli.observer import Observer
from ftcli.results import Proof
from ftcli.serving import ollama
from ftcli.serving.baking import FixedPrompt
from ftcli.serving.llama_cpp import CONVERTER, LORA_CONVERTER, QUANTISER, SERVER, LlamaCpp, token_settings

MODELFILE = "Modelfile"
_TEMPLATE = "chat_template.jinja"
_BASE = "BASE.gguf"  # stands for the user's own file
_LEAST_CONTEXT = 4096


def find_llama_cpp(options: Options) -> LlamaCpp:
    """Raises now for whatever is missing, and not after the model is merged."""
    tools = LlamaCpp(options.llama_cpp)
    for name in (CONVERTER, LORA_CONVERTER) if options.adapter_only else (CONVERTER, QUANTISER):
        tools.require(name)
    if options.quantize:
        tools.require_quantization(options.quantize.lower())
    return tools


@dataclass(frozen=True)
class GgufWriter:
    """Fills the export's folder."""

    model: Model
    options: Options
    tools: LlamaCpp
    folder: Path
    work: Path  # for what is deleted afterwards
    observer: Observer

    def convert(self, source: Path, saved: Saved) -> str:
        """Returns the file's name. `source` is deleted as soon as it can be, to spare the disk."""
        options = self.options
        kind = "lora" if options.adapter_only else options.quantize or saved.dtype.replace("fp", "f")
        file = self.folder / f"{name_of(self.model.stored)}-{kind.upper()}.gguf"
        for licence in (path for path in source.iterdir() if path.name.startswith(("LICENSE", "NOTICE"))):
            shutil.copyfile(licence, self.folder / licence.name)
        self.observer.note("Converting with llama.cpp")
        if options.adapter_only:
            self.tools.convert_adapter(source, self._base_folder, file, saved.dtype, self.work)
            if (source / _TEMPLATE).is_file():
                shutil.copyfile(source / _TEMPLATE, self.folder / _TEMPLATE)
            return file.name
        whole = self.work / "whole.gguf"
        self.tools.convert(source, whole, saved.dtype, name_of(self.model.stored), self.work)
        shutil.rmtree(source)
        if options.quantize or self._settings:
            self.tools.quantise(whole, file, options.quantize, self._settings, self.work)
            whole.unlink()
        else:
            whole.rename(file)
        return file.name

    @property
    def _base_folder(self) -> Path:
        config = base_file(self.model.base.spec, "config.json")
        assert config is not None
        return config.parent

    @property
    def _bos(self) -> list[int]:
        """The token that every prompt began with in training, if that is BOS."""
        merger = self.model.merger
        start = [*merger.renderer.leading_ids, *merger.tokens.encode(merger.renderer.sample)][:1]
        is_written = merger.renderer.template or merger.renderer.leading_ids
        return start if is_written and start == [merger.tokens.tokenizer.bos_token_id] else []

    @property
    def _settings(self) -> list[str]:
        """A server adds BOS if the tokenizer would, whatever the template does."""
        tokens = self.model.merger.tokens
        others = [token for token in self.model.trained_stop_ids if token != tokens.tokenizer.eos_token_id]
        return token_settings(others, None if bool(self._bos) == bool(tokens.leading_ids) else bool(self._bos))

    @property
    def _context(self) -> int:
        """Twice the longest training row. A model's whole context can take more memory than its weights."""
        stored = self.model.stored
        longest = stored.state.data.get("train", {}).get("lengths", {}).get("max", 0)
        wanted = max(_LEAST_CONTEXT, 1 << int(2 * (longest + stored.recipe.trainer.longest_sample)).bit_length() - 1)
        return min(wanted, context_length(self.model.base.text_config) or wanted)

    def server_arguments(self, folder: Path, file: str, base: str = _BASE) -> list[str]:
        """For llama-server, when the export is in `folder`."""
        usual = ["--ctx-size", str(self._context), "--jinja"]
        if not self.options.adapter_only:
            return ["--model", str(folder / file), *usual]
        arguments = ["--model", base, "--lora", str(folder / file), *usual]
        if (self.folder / _TEMPLATE).is_file():
            arguments += ["--chat-template-file", str(folder / _TEMPLATE)]
        return [*arguments, "--override-kv", ",".join(self._settings)] if self._settings else arguments

    def prove(self, prover: Prover, file: str, saved: Saved) -> list[Proof]:
        """In llama-server, if that is installed. An adapter is tried on its base, which is converted for that."""
        if not self.tools.find(SERVER):
            self.observer.warn(f"{SERVER} is not installed, so the file was not tried in it")
            return []
        base = self.work / "base.gguf"
        if self.options.adapter_only:
            if self.model.base.dequantised_from or stored_as(self.model.base.config):
                self.observer.warn(f"The base model is stored quantised, so the adapter was not tried in {SERVER}")
                return []
            self.tools.convert(self._base_folder, base, "auto", "base", self.work)
        self.observer.note(f"Trying it in {SERVER}")
        with self.tools.serve(self.server_arguments(self.folder, file, str(base)), self.work) as server:
            return [prover.in_llama_server(server, saved)]

    def go_template(self, prompt: FixedPrompt) -> str:
        """Without BOS, which Ollama adds."""
        merger = self.model.merger
        if not merger.renderer.template or not self.model.stored.has_chats:
            return ollama.plain_go_template(prompt)

        def render(messages: list[dict[str, Any]]) -> str:
            text = merger.renderer.turn(Chat([*messages, ASSISTANT])).prompt
            return text.removeprefix(merger.tokens.decode(self._bos))

        return ollama.go_template(render, prompt)

    def write_modelfile(self, file: str, template: str, system: str | None) -> None:
        stops = map(self.model.merger.tokens.spelling, self.model.trained_stop_ids)
        text = ollama.modelfile(file, template, system, list(stops), self._context)
        (self.folder / MODELFILE).write_text(text, encoding="utf-8")

    def prove_in_ollama(self, prover: Prover, probes: Sequence[Probe]) -> list[Proof]:
        """If it is installed."""
        if not (program := ollama.find_ollama()):
            self.observer.warn("Ollama is not installed, so the Modelfile was not tried in it")
            return []
        self.observer.note("Trying it in Ollama")
        with ollama.serve(program, self.folder / MODELFILE, self.work) as server:
            return [prover.in_ollama(server, probes, self._bos)]

    def ollama_command(self, folder: Path) -> str:
        name = name_of(self.model.stored)
        return f"ollama create {name} -f {shlex.quote(str(folder / MODELFILE))} && ollama run {name}"
