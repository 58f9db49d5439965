"""Takes an export through its steps: check the flags, write the weights, convert them, try them, write the card."""

import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import LoraConfig
from safetensors import SafetensorError

from ftcli.commands.export import heads
from ftcli.commands.export.card import CARD, export_card
from ftcli.commands.export.gguf import GgufWriter, context_of, find_llama_cpp
from ftcli.commands.export.gguf_tokenizer import space_prefixes, token_metadata, uses_template
from ftcli.commands.export.importance import calibration_text
from ftcli.commands.export.logits import LogitReader
from ftcli.commands.export.modelfile import MODELFILE, ModelfileWriter
from ftcli.commands.export.options import Options, name_of
from ftcli.commands.export.probes import (
    Probe,
    as_sent,
    build_probes,
    image_probe,
    reasoning_tags,
    row_arguments,
    spells_special_token,
)
from ftcli.commands.export.prompt import client_needs, fixed_prompt, fixed_system, obstacle_to_baking, server_variables
from ftcli.commands.export.proof import Prover, measured
from ftcli.commands.export.scoring import ExportScorer
from ftcli.commands.export.weights import Saved, WeightWriter
from ftcli.commands.model_source import Model, open_model
from ftcli.commands.saved_run import SavedRun
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.head_merging import TextMerger
from ftcli.disk.kinds import MANIFEST, Kind
from ftcli.disk.manifest import manifest_of, writing_folder
from ftcli.disk.staging import claimed, files_in
from ftcli.errors import InputError, RunError, first_line, listing
from ftcli.generation.vllm_lora import lora_flags
from ftcli.model.scratch import Scratch
from ftcli.observer import Observer
from ftcli.results import Exported, ExportScores, Proof
from ftcli.runs.folder import owner_of
from ftcli.serving.baking import FixedPrompt, baked, plain_template
from ftcli.serving.llama_cpp import SERVER, LlamaCpp


def export_model(run: SavedRun, output: Path, options: Options, overwrite: bool, observer: Observer) -> Exported:
    """Exports a run's model to the folder `output`, which appears only when all of it is written and checked."""
    options = options.for_run(run)
    options.require_possible(run)
    served = run.recipe.trainer.quantize_for
    if served and options.quantize != served and (options.quantize or options.is_gguf):
        observer.warn(f"This run was trained for {served}, and only an export in {served} has exactly its weights")
    for other in options.merge.runs[1:] if options.merge else ():
        _check_output(other, output, overwrite)
    _check_output(run, output, overwrite)  # before a lock is put in its folder
    with claimed(output):
        _check_output(run, output, overwrite)
        return _export(run, output, options, observer)


def _export(run: SavedRun, output: Path, options: Options, observer: Observer) -> Exported:
    prompt = fixed_prompt(run) if options.bake_prompt else None
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # see ranks.join
    model = open_model(run)
    head_flags = heads.server_flags(model) if run.has_head and options.is_gguf else []
    tools = find_llama_cpp(options, observer) if options.is_gguf else None
    if prompt and run.scores and not model.merger.renderer.template:
        raise InputError("--bake-prompt: this reward model has no chat template.\n  Leave the flag out.")
    made_from = run.fingerprint | (options.merge.fingerprint if options.merge else {})
    try:
        with (
            writing_folder(output.resolve(), Kind.EXPORT, run.step, made_from) as partial,
            TemporaryDirectory(dir=partial) as work,
        ):
            export = _Export(run, model, options, prompt, output, partial, Path(work), observer)
            if isinstance(model.merger, TextMerger):
                return export.head_as_gguf(tools, head_flags) if tools else export.head_for_transformers()
            if tools:
                return export.as_gguf(tools)
            return export.for_transformers()
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {output}: {first_line(error)}.\n  Free some space, or choose another.") from error


@dataclass(frozen=True)
class _Export:
    """This is an export while it is being made."""

    run: SavedRun
    model: Model
    options: Options
    baked_prompt: FixedPrompt | None
    output: Path  # where it will be
    folder: Path  # where it is until then
    work: Path  # for what is deleted afterwards
    observer: Observer
    scores: list[ExportScores] = field(default_factory=list)  # once `_score` has run

    def for_transformers(self) -> Exported:
        """Writes a transformers or peft folder, and tries its tokenizer and any image processor."""
        saved = self._save(self.folder, ())
        proofs = []
        if self.options.check:
            proofs.append(self._prover.in_transformers(self.folder))
            if self.model.stored.has_images:
                proofs.append(self._prover.in_processor(self.folder, image_probe(self.model)))
        self._score(self.folder)
        return self._finished(saved, proofs, None, lambda folder: self._commands(folder, saved))

    def as_gguf(self, tools: LlamaCpp) -> Exported:
        """Writes a GGUF file, and for Ollama a Modelfile too, and tries them in their servers."""
        options = self.options
        tools.require_architecture(self.model.base.config.architectures or (), self.work)
        metadata = token_metadata(self.model, self._reasoning_tags)
        writer = GgufWriter(self.model, options, tools, metadata, self.folder, self.work, self.observer)
        modelfile = ModelfileWriter(self.model, self._supplied, self._reasoning_tags, self.observer)
        # This raises for what Ollama cannot take, so it comes before the slow steps.
        settings = modelfile.settings(options.check) if options.is_ollama else None
        text = calibration_text(self.model, options.quantize or "", tools, self.observer)
        source = self.work / "model"
        probes = measured(self._prover.probes) if options.check else []
        saved = self._save(source, probes)
        file = writer.convert(source, saved, text)
        proofs = writer.prove(self._prover, file, saved, self._score) if options.check else []
        if not settings:
            return self._finished(
                saved, proofs, file, lambda folder: [shlex.join([SERVER, *writer.server_arguments(folder, file)])]
            )

        (self.folder / MODELFILE).write_text(f"FROM ./{file}\n{settings}", encoding="utf-8")
        if self._has_tools:
            fix = "For tools, serve the same file with llama-server"
            self.observer.warn(f"Ollama rewrites tools' JSON, so the Modelfile has no tools. {fix}")
        varied = row_arguments(self.model, self._probes)
        if varied:
            self.observer.warn(
                f"The training rows set the chat template arguments {listing(sorted(varied))}, which Ollama's clients "
                "cannot set"
            )
        if options.check:
            proofs += modelfile.prove(self._prover, saved, self.folder, self.work)
        return self._finished(saved, proofs, file, lambda folder: [modelfile.command(folder)])

    def head_for_transformers(self) -> Exported:
        """Writes a folder for transformers and sentence-transformers of a model that takes plain texts."""
        prover = heads.HeadProver.of(self.model)
        saved = self._save_head(self.folder, prover)
        proofs = [prover.in_transformers(self.folder, saved.difference)] if self.options.check else []
        return self._finished(saved, proofs, None, lambda folder: [])

    def head_as_gguf(self, tools: LlamaCpp, flags: list[str]) -> Exported:
        """Writes a GGUF file of an embedding model or a reranker, and tries it in llama-server with these flags."""
        model = self.model
        prover = heads.HeadProver.of(model)
        writer = GgufWriter(
            model, self.options, tools, heads.token_settings(model), self.folder, self.work, self.observer
        )
        tools.require_architecture(model.base.config.architectures or (), self.work)
        text = calibration_text(model, self.options.quantize or "", tools, self.observer)
        source = self.work / "model"
        saved = self._save_head(source, prover)
        heads.write_tokenizer_for_converter(model, source)
        file = writer.convert(source, saved, text)
        longest = str(min(model.merger.cap or context_of(model), context_of(model)))

        def arguments(folder: Path) -> list[str]:  # a text is computed in one batch
            sizes = [word for flag in ("--ctx-size", "--batch-size", "--ubatch-size") for word in (flag, longest)]
            return ["--model", str(folder / file), *flags, *sizes]

        proofs = []
        if self.options.check and writer.has_server():
            before = saved.before.text if saved.before else None
            with tools.serve(arguments(self.folder), self.work) as server:
                proofs.append(prover.in_llama_server(server, before, saved.tuned.text, bool(self.options.quantize)))
        return self._finished(saved, proofs, file, lambda folder: [shlex.join([SERVER, *arguments(folder)])])

    def _score(self, export: Path | str) -> None:
        """Compares a quantised or merged export with its runs. `export` is its folder, or the URL of its server."""
        options = self.options
        if options.rows_to_score:
            runs = list(options.merge.runs) if options.merge else [self.run]
            self.scores.extend(ExportScorer(runs, options.rows_to_score, self.work, self.observer).scores(export))

    def _save_head(self, folder: Path, prover: heads.HeadProver) -> Saved:
        return WeightWriter(self.model, self.options, None, prover, Scratch(self.work), self.observer).save(folder)

    @cached_property
    def _probes(self) -> list[Probe]:
        return build_probes(self.model)

    @cached_property
    def _reasoning_tags(self) -> tuple[str, str] | None:
        return reasoning_tags(self.model, self._probes)

    @property
    def _has_tools(self) -> bool:
        in_rows = any(probe.request.tools for probe in self._probes)
        return in_rows or any(source.tools for source in self.model.stored.chat_sources)

    @property
    def _is_chat(self) -> bool:
        """Returns whether the export has a chat template."""
        return bool(self.baked_prompt or uses_template(self.model))

    @cached_property
    def _supplied(self) -> FixedPrompt:
        """Returns what the export's chat template adds to a client's messages.

        Ollama may choose the file's template over the Modelfile's, so the two supply the same.
        """
        options = self.options
        if not (self._is_chat and (self.baked_prompt or options.is_gguf)):
            return FixedPrompt()
        if options.is_ollama:  # whose clients cannot set a template's arguments
            prompt = self.baked_prompt or FixedPrompt(fixed_system(self.model.stored))
            left_to_clients = set[str]()
        else:
            prompt = self.baked_prompt or FixedPrompt()
            left_to_clients = row_arguments(self.model, self._probes)
        arguments = self.model.recipe.preprocessing.chat_template_args
        fixed = {name: value for name, value in arguments.items() if name not in left_to_clients}
        unset = [name for name in server_variables(self.model) if options.is_gguf and name not in left_to_clients]
        return replace(prompt, template_args=fixed, unset_args=tuple(unset))

    @cached_property
    def _prover(self) -> Prover:
        spelt = [probe for probe in self._probes if spells_special_token(self.model, probe)]
        if spelt:
            cause = f"{spelt[0].source} spells out a special token, which training kept as text"
            self.observer.warn(f"{cause}. Servers will read such text as the special token instead")
        probes = as_sent([probe for probe in self._probes if probe not in spelt], self._supplied)
        return Prover(self.model, probes, self._is_chat, self._reasoning_tags, self.observer)

    def _save(self, folder: Path, probes: Sequence[Probe]) -> Saved:
        """Writes the weights as a transformers or peft folder, and reads the logits of the `probes`' answers."""
        scratch = Scratch(self.work)
        reader = LogitReader.of(self.model, probes, scratch)
        return WeightWriter(self.model, self.options, self._template(), reader, scratch, self.observer).save(folder)

    def _template(self) -> str | None:
        """Returns the export's chat template. If the tokenizer has several, they are all baked in place."""
        merger = self.model.merger
        renderer = merger.renderer
        prompt = self._supplied
        if not self.baked_prompt and prompt == FixedPrompt():
            return renderer.template
        as_parts = isinstance(renderer, ChatRenderer) and renderer.chat.as_parts
        tokenizer = self.model.base.tokenizer
        if isinstance(tokenizer.chat_template, dict):
            templates = tokenizer.chat_template.items()
            tokenizer.chat_template = {name: baked(text, prompt, as_parts) for name, text in templates}
        return baked(renderer.template or self._plain_template(), prompt, as_parts)

    def _plain_template(self) -> str:
        """Returns a template for a run that had none. transformers adds no space after a BOS that is spelt out."""
        merger = self.model.merger
        bos = merger.tokens.decode(merger.renderer.leading_ids)
        if bos and not self.options.is_gguf and space_prefixes(self.model) == (True, False):
            bos += " "
        return plain_template(bos)

    def _commands(self, folder: Path, saved: Saved) -> list[str]:
        """Returns the commands that serve a transformers or peft export in `folder`.

        For the card, `folder` is the empty path. A card is public, so its commands name no path on this machine.
        """
        if self.model.stored.scores:
            return []
        if not self.options.adapter_only:
            return [shlex.join([program, "serve", str(folder)]) for program in ("transformers", "vllm")]
        base = self.model.base.spec
        config: Any = LoraConfig.from_pretrained(str(self.folder))
        name = name_of(self.model.stored)
        module = f"{name}={folder}"
        if config.target_parameters or "," in module:  # with a comma, vLLM reads it as JSON
            module = json.dumps({"name": name, "path": str(folder), "is_3d_lora_weight": True})
        base_name = base.name
        if folder == Path() and os.path.isabs(base_name):
            base_name = Path(base_name).name
        words = ["vllm", "serve", base_name]
        if base.revision:
            words += ["--revision", base.revision]
        if base.trust_remote_code:
            words.append("--trust-remote-code")
        words += [*lora_flags(config, saved.adapts_embeddings), "--lora-modules", module]
        if self._is_chat:
            words += ["--chat-template", str(folder / "chat_template.jinja")]
        return [shlex.join(words)]

    def _finished(
        self, saved: Saved, proofs: list[Proof], file: str | None, commands: Callable[[Path], list[str]]
    ) -> Exported:
        """Writes the card, and returns the export's result. `commands` gives those that serve it from a folder."""
        run = self.run
        options = self.options
        result: Exported = {
            "folder": str(self.output),
            "step": run.step,
            "dtype": saved.dtype.value,
            "difference": saved.difference,
            "kept": saved.kept,
            "format": str(options.format),
            "file": file and str(self.output / file),
            "quantization": options.quantize,
            "adapter_only": options.adapter_only,
            "baked": options.bake_prompt,
            "can_bake": not (run.has_head or obstacle_to_baking(run)),
            "client_sends": self._client_needs(public=False),
            "proofs": proofs,
            "scores": self.scores,
            "serve": commands(self.output),
        }
        public = result.copy()
        public["client_sends"] = self._client_needs(public=True)
        public["serve"] = commands(Path())
        code = None if options.is_gguf or options.adapter_only else saved.code
        (self.folder / CARD).write_text(
            export_card(run, public, code, self.model.base, options.merge), encoding="utf-8"
        )
        return result

    def _client_needs(self, public: bool) -> list[str]:
        """Lists what a client must send beyond its text. A `public` list quotes no row."""
        run = self.model.stored
        if isinstance(self.model.merger, TextMerger):
            return heads.client_needs(self.model)
        is_chat = self._is_chat or self.options.is_ollama
        has_tools = self._has_tools and not self.options.is_ollama
        needs = client_needs(run, self._supplied, is_chat, has_tools, public)
        images = self.model.merger.images
        if run.has_images and images and images.max_pixels and not images.size_setting:  # no setting has the limit
            needs.append(f"Its images shrunk to at most {images.max_pixels:,} pixels")
        return needs


def _check_output(run: SavedRun, output: Path, overwrite: bool) -> None:
    """Raises unless the export may be written to `output`.

    Even --overwrite replaces only an earlier export, and only if nothing has been put beside it.
    """
    target = output.resolve()
    owner = owner_of(output)
    needed = [run.folder.path, *(Path(name) for name in run.recipe.models().values() if os.path.isabs(name))]
    if any(path.resolve().is_relative_to(target) for path in needed) or (owner and target != owner.export.resolve()):
        raise InputError(
            f"--output: {output} overlaps a run's folder or a model that the run needs.\n  Choose another folder."
        )
    if target == Path.cwd():
        raise InputError("--output: the working directory cannot be replaced.\n  Name a new folder.")
    if not target.exists() or (target.is_dir() and not set(files_in(target)) - {MANIFEST}):
        return
    earlier = manifest_of(target, Kind.EXPORT)
    if not earlier.files:
        raise InputError(f"--output: {output} exists, and is not an earlier export.\n  Choose another folder.")
    others = earlier.foreign()
    if others:
        cause = f"--output: {output} also holds {listing(others)}, which ftcli did not write, or which has changed."
        raise InputError(f"{cause}\n  Move that away, or choose another folder.")
    if not overwrite:
        raise InputError(f"{output} exists.\n  Pass --overwrite, or choose another folder with --output.")
