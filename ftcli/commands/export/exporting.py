"""The steps of an export: check what is asked, write the weights, convert them, try them, and say how to serve them."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from ftcli.commands.export.card import CARD, export_card
from ftcli.commands.export.gguf import GgufWriter, find_llama_cpp
from ftcli.commands.export.logits import LogitReader
from ftcli.commands.export.options import Format, Options, name_of
from ftcli.commands.export.probes import Probe, build_probes, image_probe
from ftcli.commands.export.prompt import client_needs, fixed_prompt, fixed_system, obstacle_to_baking
from ftcli.commands.export.proof import Prover, measured
from ftcli.commands.export.weights import Saved, WeightWriter
from ftcli.commands.trained import Model, Stored, open_model
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.disk.manifest import manifest_of, writing_folder
from ftcli.disk.recognising import MANIFEST, Kind
from ftcli.disk.staging import claimed, files_in
from ftcli.errors import InputError, RunError, first_line, listing
from ftcli.model.scratch import Scratch
from ftcli.observer import Observer
from ftcli.results import Exported, Proof
from ftcli.runs.folder import owner_of
from ftcli.serving.baking import FixedPrompt, baked, plain_template
from ftcli.serving.llama_cpp import SERVER, LlamaCpp

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what its --max-lora-rank takes


def export_model(stored: Stored, output: Path, options: Options, overwrite: bool, observer: Observer) -> Exported:
    """The folder appears only when all of it is written and checked."""
    options.require_possible(stored)
    _check_output(stored, output, overwrite)  # before a lock is put in its folder
    with claimed(output):
        _check_output(stored, output, overwrite)
        return _export(stored, output, options, observer)


def _export(stored: Stored, output: Path, options: Options, observer: Observer) -> Exported:
    prompt = fixed_prompt(stored) if options.bake_prompt else None
    tools = find_llama_cpp(options) if options.is_gguf else None
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # see ranks.join
    model = open_model(stored)
    if prompt and stored.scores and not model.merger.renderer.template:
        raise InputError("--bake-prompt: this reward model has no chat template.\n  Leave the flag out.")
    try:
        with (
            writing_folder(output.resolve(), Kind.EXPORT, stored.step, stored.fingerprint) as partial,
            TemporaryDirectory(dir=partial) as work,
        ):
            export = _Export(model, options, prompt, output, partial, Path(work), observer)
            return export.as_gguf(tools) if tools else export.for_transformers()
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {output}: {first_line(error)}.\n  Free some space, or choose another.") from error


@dataclass(frozen=True)
class _Export:
    """One export while it is being made."""

    model: Model
    options: Options
    baked_prompt: FixedPrompt | None
    output: Path  # where it will be
    folder: Path  # where it is until then
    work: Path
    observer: Observer

    def for_transformers(self) -> Exported:
        saved = self._save(self.folder, ())
        proofs = [self._prover.in_transformers(self.folder)]
        if self.model.stored.has_images:
            proofs.append(self._prover.in_processor(self.folder, image_probe(self.model)))
        return self._finished(saved, proofs, None, self._commands(self.output), self._commands(Path()))

    def as_gguf(self, tools: LlamaCpp) -> Exported:
        options = self.options
        writer = GgufWriter(self.model, options, tools, self.folder, self.work, self.observer)
        tools.require_architecture(self.model.base.config.architectures or (), self.work)
        go_template = writer.go_template(self._supplied) if options.format == Format.OLLAMA else None
        source = self.work / "model"
        saved = self._save(source, measured(self._probes) if options.check and tools.find(SERVER) else ())
        file = writer.convert(source, saved)
        proofs = writer.prove(self._prover, file, saved) if options.check else []
        if not go_template:
            commands = ([shlex.join([SERVER, *writer.server_arguments(at, file)])] for at in (self.output, Path()))
            return self._finished(saved, proofs, file, *commands)

        writer.write_modelfile(file, go_template, self._supplied.system)
        if self._has_tools:
            fix = "For tools, serve the same file with llama-server"
            self.observer.warn(f"Ollama rewrites tools' JSON, so the Modelfile has no tools and refuses them. {fix}")
        if options.check:
            proofs += writer.prove_in_ollama(self._prover, self._probes_for_ollama)
        return self._finished(saved, proofs, file, *([writer.ollama_command(at)] for at in (self.output, Path())))

    @cached_property
    def _probes(self) -> list[Probe]:
        return build_probes(self.model, self.baked_prompt)

    @property
    def _probes_for_ollama(self) -> list[Probe]:
        """The Modelfile has the system message even if the prompt is not baked."""
        probes = self._probes if self.baked_prompt else build_probes(self.model, self._supplied)
        return [one for one in probes if not (one.request.tools or one.request.template_args)]

    @property
    def _has_tools(self) -> bool:
        in_rows = any(probe.request.tools for probe in self._probes)
        return in_rows or any(source.tools for source in self.model.stored.chat_sources)

    @property
    def _is_chat(self) -> bool:
        return bool(self.baked_prompt or (self.model.merger.renderer.template and self.model.stored.has_chats))

    @property
    def _supplied(self) -> FixedPrompt:
        """What the export adds to a client's messages."""
        stored = self.model.stored
        in_modelfile = FixedPrompt(fixed_system(stored), template_args=stored.recipe.preprocessing.chat_template_args)
        return self.baked_prompt or (in_modelfile if self.options.format == Format.OLLAMA else FixedPrompt())

    @property
    def _prover(self) -> Prover:
        return Prover(self.model, self._probes, self._is_chat, self.observer)

    def _save(self, folder: Path, probes: Sequence[Probe]) -> Saved:
        scratch = Scratch(self.work)
        reader = LogitReader.of(self.model, probes, scratch)
        return WeightWriter(self.model, self.options, self._template(), reader, scratch, self.observer).save(folder)

    def _template(self) -> str | None:
        """A tokenizer that has several gets them all baked."""
        merger = self.model.merger
        renderer = merger.renderer
        if not (prompt := self.baked_prompt):
            return renderer.template
        as_parts = isinstance(renderer, ChatRenderer) and renderer.chat.as_parts
        tokenizer = self.model.base.tokenizer
        if isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = {k: baked(one, prompt, as_parts) for k, one in tokenizer.chat_template.items()}
        return baked(renderer.template or plain_template(merger.tokens.decode(renderer.leading_ids)), prompt, as_parts)

    def _commands(self, folder: Path) -> list[str]:
        """Those that serve a transformers or peft folder. On a card, which is public, no folder has its path."""
        if self.model.stored.scores:
            return []
        if not self.options.adapter_only:
            return [shlex.join([program, "serve", str(folder)]) for program in ("transformers", "vllm")]
        base = self.model.base.spec
        rank = json.loads((self.folder / "adapter_config.json").read_bytes())["r"]
        words = ["vllm", "serve", Path(base.name).name if folder == Path() and os.path.isabs(base.name) else base.name]
        words += ["--revision", base.revision] if base.revision else []
        words += ["--enable-lora", "--max-lora-rank", str(next((one for one in _VLLM_RANKS if one >= rank), rank))]
        words += ["--lora-modules", f"{name_of(self.model.stored)}={folder}"]
        words += ["--chat-template", str(folder / "chat_template.jinja")] if self._is_chat else []
        return [shlex.join(words)]

    def _finished(
        self, saved: Saved, proofs: list[Proof], file: str | None, commands: list[str], commands_on_card: list[str]
    ) -> Exported:
        """Writes the card."""
        stored = self.model.stored
        options = self.options
        is_ollama = options.format == Format.OLLAMA
        facts = stored, self._supplied, self._is_chat or is_ollama, self._has_tools and not is_ollama
        images = self.model.merger.images if stored.has_images else None
        limit = images.max_pixels if images and not images.size_setting else None  # which no setting carries
        shrunk = [f"Its images shrunk to at most {limit:,} pixels"] if limit else []
        result: Exported = {
            "folder": str(self.output),
            "step": stored.step,
            "dtype": saved.dtype.value,
            "difference": saved.difference,
            "kept": saved.kept,
            "format": str(options.format),
            "file": file and str(self.output / file),
            "quantization": options.quantize and options.quantize.lower(),
            "adapter_only": options.adapter_only,
            "baked": options.bake_prompt,
            "can_bake": not obstacle_to_baking(stored),
            "client_sends": client_needs(*facts, public=False) + shrunk,
            "proofs": proofs,
            "serve": commands,
        }
        public = result.copy()
        public["client_sends"] = client_needs(*facts, public=True) + shrunk
        public["serve"] = commands_on_card
        code = None if options.is_gguf or options.adapter_only else saved.code
        (self.folder / CARD).write_text(export_card(stored, public, code), encoding="utf-8")
        return result


def _check_output(stored: Stored, output: Path, overwrite: bool) -> None:
    """Even --overwrite replaces only an earlier export, and only if nothing has been put beside it."""
    target = output.resolve()
    owner = owner_of(output)
    needed = [stored.folder.path, *(Path(name) for name in stored.recipe.models().values() if os.path.isabs(name))]
    if any(path.resolve().is_relative_to(target) for path in needed) or (owner and target != owner.export.resolve()):
        raise InputError(f"--output: a run needs {output}.\n  Choose another folder.")
    if target == Path.cwd():
        raise InputError("--output: the working directory cannot be replaced.\n  Name a new folder.")
    if not target.exists() or (target.is_dir() and not set(files_in(target)) - {MANIFEST}):
        return
    if not (earlier := manifest_of(target, Kind.EXPORT)).files:
        raise InputError(f"--output: {output} exists, and is not an earlier export.\n  Choose another folder.")
    if others := earlier.foreign():
        cause = f"--output: {output} also holds {listing(others)}, which ftcli did not write, or which has changed."
        raise InputError(f"{cause}\n  Move that away, or choose another folder.")
    if not overwrite:
        raise InputError(f"{output} exists.\n  Pass --overwrite, or choose another folder with --output.")
