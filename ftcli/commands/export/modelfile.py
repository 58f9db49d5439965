"""Makes an export's Modelfile, and tries it in Ollama."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.commands.export.gguf import context_of
from ftcli.commands.export.gguf_tokenizer import bos_ids, missing_space, uses_template
from ftcli.commands.export.options import name_of
from ftcli.commands.export.prompt import render_prompt
from ftcli.commands.export.proof import Prover
from ftcli.commands.export.weights import Saved
from ftcli.commands.model_source import Model
from ftcli.errors import InputError
from ftcli.observer import Observer
from ftcli.results import Proof
from ftcli.serving import go_template, ollama
from ftcli.serving.baking import FixedPrompt

MODELFILE = "Modelfile"


@dataclass(frozen=True)
class ModelfileWriter:
    """Makes the Modelfile of an export, and tries it in Ollama."""

    model: Model
    prompt: FixedPrompt
    reasoning_tags: tuple[str, str] | None
    observer: Observer

    def settings(self, will_be_tried: bool) -> str:
        """Returns the Modelfile without its FROM line. Raises if Ollama cannot be given the run's prompt."""
        stops = [self.model.merger.tokens.spelling(token) for token in self.model.trained_stop_ids]
        if uses_template(self.model):
            template = go_template.for_chats(self._render, self.prompt, self.reasoning_tags)
        else:
            template = go_template.for_plain_text(self.prompt, self.reasoning_tags)
        lines = ollama.settings(template, self.prompt.system, stops, context_of(self.model))
        family = self.model.base.config.model_type
        if family.startswith(ollama.BUILT_IN_RENDERERS):
            self._require_stock_prompt(family, will_be_tried)
        if family.startswith("gemma4"):
            lines += ollama.gemma_4_settings(self._render([{"role": "user", "content": "a"}]))
        return "".join(f"{line}\n" for line in lines)

    def _render(self, messages: list[dict[str, Any]]) -> str:
        """Returns the prompt without BOS, which Ollama adds."""
        bos = self.model.merger.tokens.decode(bos_ids(self.model))
        return missing_space(self.model) + render_prompt(self.model, messages).removeprefix(bos)

    def _require_stock_prompt(self, family: str, will_be_tried: bool) -> None:
        """Raises unless a trial can still show that Ollama's built-in prompt is the run's."""
        cause = f"--format ollama: Ollama has a built-in prompt for {family} models, and ignores any template"
        if not uses_template(self.model) or self.prompt.wraps:
            raise InputError(f"{cause}.\n  {go_template.USE_LLAMA_SERVER}")
        if will_be_tried and not ollama.find_ollama():
            fix = "Install Ollama, so that ftcli can compare that prompt with the run's, or pass --no-check."
            raise InputError(f"{cause}.\n  {fix}")

    def prove(self, prover: Prover, saved: Saved, folder: Path, work: Path) -> list[Proof]:
        """Tries the Modelfile in Ollama, if that is installed."""
        program = ollama.find_ollama()
        if not program:
            self.observer.warn("Ollama is not installed, so the Modelfile was not tried in it")
            return []
        self.observer.note("Trying it in Ollama")
        with ollama.serve(program, folder / MODELFILE, work) as server:
            return [prover.in_ollama(server, saved)]

    def command(self, folder: Path) -> str:
        """Returns the command that serves the export in `folder`."""
        name = name_of(self.model.stored)
        return f"ollama create {name} -f {shlex.quote(str(folder / MODELFILE))} && ollama run {name}"
