"""Trying an export in the program that will run it: the tokens that a chat becomes, stopping, and the tuning kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, ProcessorMixin
from transformers.generation.stopping_criteria import EosTokenCriteria

from ftcli.commands.export.logits import share_of_the_way
from ftcli.commands.export.options import quoted
from ftcli.commands.export.probes import Probe
from ftcli.commands.export.weights import ENOUGH_KEPT, Saved
from ftcli.commands.trained import Model
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.errors import RunError
from ftcli.model.vision import load_processor
from ftcli.observer import Observer
from ftcli.recipe.models import BaseModel
from ftcli.results import Proof
from ftcli.serving.llama_cpp import SERVER, LlamaServer
from ftcli.serving.ollama import OllamaServer
from ftcli.serving.programs import SKIP_CHECK

_ANSWERED = 3  # probes
_ANSWER_TOKENS = 256
_LIKELIEST = 200  # tokens at each place, of those that a server is asked about


def measured(probes: Sequence[Probe]) -> list[Probe]:
    """Those on whose answers the tuning is measured. It shows best on the run's own rows."""
    return [probe for probe in probes if probe.is_real] or list(probes)


@dataclass(frozen=True)
class Prover:
    """A difference in the tokens is warned about. A stop token that does not stop is an error."""

    model: Model
    probes: Sequence[Probe]
    is_chat: bool  # the export has a chat template
    observer: Observer

    def in_transformers(self, folder: Path) -> Proof:
        """`transformers serve` and vLLM both go by this tokenizer and generation config."""
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.model.base.spec.trust_remote_code)
        renderer = self.model.merger.renderer
        found = []
        for request in (probe.request for probe in self.probes):
            if not self.is_chat:
                found.append(tokenizer.encode(request.text))
                continue
            messages = (
                list(map(renderer.chat.adapted, request.messages)) if isinstance(renderer, ChatRenderer) else None
            )
            options = {"tools": request.tools, "add_generation_prompt": True, **request.template_args}
            found.append(tokenizer.apply_chat_template(messages or request.messages, return_dict=False, **options))
        proof = self._compared("transformers", self.probes, found)
        if not self.model.stored.scores:
            is_over = EosTokenCriteria(GenerationConfig.from_pretrained(folder).eos_token_id)
            for token in self.model.trained_stop_ids:
                self._require_stop("transformers", token, bool(is_over(torch.tensor([[token]]), None)))  # type: ignore[arg-type]
        return proof

    def in_processor(self, folder: Path, probe: Probe) -> Proof:
        """Servers make an image's tokens with the folder's processor."""
        base = self.model.base
        spec = BaseModel(name=str(folder.absolute()), trust_remote_code=base.spec.trust_remote_code)
        options = {"add_generation_prompt": True, "tokenize": True, **probe.request.template_args}
        processor = load_processor(spec, base.config, "The export")
        # Not the processor's own method, which may read the settings of the video processor that it was loaded without.
        found: Any = ProcessorMixin.apply_chat_template(processor, probe.request.messages, **options)
        return self._compared("transformers' processor", [probe], [list(map(int, found[0]))])

    def in_llama_server(self, server: LlamaServer, saved: Saved) -> Proof:
        """Each stop token is forced once, since the model may not choose to say it."""
        proof = self._compared(SERVER, self.probes, [server.tokens(one.request, self.is_chat) for one in self.probes])
        for token in self.model.trained_stop_ids if self.probes else ():
            self._require_stop(SERVER, token, server.stops(self.probes[-1].prompt, 2, forced=token))
        self._count_stops(proof, [server.stops(probe.prompt, self._room) for probe in self.probes[:_ANSWERED]])
        if saved.before is None or saved.before.answers is None or saved.tuned.answers is None:
            return proof
        harmless = self.model.merger.tokens.encode("a")[-1]
        contexts = [one.prompt + one.answer[:n] for one in measured(self.probes) for n in range(len(one.answer))]
        served = [server.likeliest(context, _LIKELIEST, harmless) for context in contexts]
        proof["kept"] = kept = share_of_the_way(saved.before.answers, saved.tuned.answers, served)
        if kept < ENOUGH_KEPT:
            fix = "Export with more bits, and compare the answers with `ftcli evaluate --endpoint`"
            self.observer.warn(f"In {SERVER}, the export keeps only {kept:.0%} of the tuning. {fix}")
        return proof

    def in_ollama(self, server: OllamaServer, probes: Sequence[Probe], bos: list[int]) -> Proof:
        """It does not show its tokens. So its text is compared, and the number of tokens that it made of that."""
        found = []
        stops = []
        for index, probe in enumerate(probes):
            count, has_stopped = server.answer(probe.request, self._room if index < _ANSWERED else 1)
            ids = bos + list(self.model.merger.tokens.encode(server.text(probe.request)))
            found.append(ids if count == len(ids) or ids != probe.prompt else count)
            stops.append(has_stopped)
        proof = self._compared("Ollama", probes, found)
        self._count_stops(proof, stops[:_ANSWERED])
        return proof

    @property
    def _long_answer(self) -> int:
        """Of the training rows, in tokens."""
        known = self.model.stored.state.data.get("train", {}).get("long_answer")
        return int(self.model.stored.recipe.trainer.longest_sample or known or _ANSWER_TOKENS)

    @property
    def _room(self) -> int:
        return min(_ANSWER_TOKENS, 2 * self._long_answer + 16)

    def _compared(self, program: str, probes: Sequence[Probe], found: Sequence[list[int] | int]) -> Proof:
        """`found` has each probe's tokens, or only a wrong number of them."""
        wrong = [(probe, ids) for probe, ids in zip(probes, found, strict=True) if ids != probe.prompt]
        if wrong:
            cause = f"{program} gives the model other tokens than training did, in {len(wrong)} of {len(probes)} chats"
            self.observer.warn(f"{cause}. In {wrong[0][0].source}, {self._first_difference(*wrong[0])}")
        return {"program": program, "chats": len(probes), "same_tokens": len(probes) - len(wrong)}

    def _first_difference(self, probe: Probe, ids: list[int] | int) -> str:
        if isinstance(ids, int):
            return f"it makes {ids:,} tokens of the same text, and not {len(probe.prompt):,}"
        pairs = enumerate(zip(ids, probe.prompt, strict=False))
        start = next((index for index, (a, b) in pairs if a != b), min(len(ids), len(probe.prompt)))
        tokens = self.model.merger.tokens
        theirs, ours = (quoted([tokens.decode([i]) for i in one[start : start + 4]]) for one in (ids, probe.prompt))
        return f"from token {start + 1:,} it has {theirs} for {ours}"

    def _require_stop(self, program: str, token: int, stops: bool) -> None:
        if not stops:
            cause = f"{program} does not end an answer at {self.model.merger.tokens.spelling(token)}, as training did."
            raise RunError(f"{cause}\n  Nothing was saved. {SKIP_CHECK if program == SERVER else ''}".rstrip())

    def _count_stops(self, proof: Proof, stops: list[bool]) -> None:
        proof["answers"] = len(stops)
        proof["stopped"] = sum(stops)
        if self.model.stored.has_chats and not all(stops) and self._room >= 2 * self._long_answer:
            count = f"{stops.count(False)} of {len(stops)} answers"
            self.observer.warn(f"In {proof['program']}, {count} did not end within {self._room} tokens")
