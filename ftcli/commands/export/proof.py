"""Tries an export in the program that will run it: the tokens that a chat becomes, stopping, and the tuning kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer, GenerationConfig, ProcessorMixin
from transformers.generation.stopping_criteria import EosTokenCriteria

from ftcli.commands.export.gguf_tokenizer import bos_ids
from ftcli.commands.export.logits import share_kept_in_server
from ftcli.commands.export.options import quoted
from ftcli.commands.export.probes import Probe
from ftcli.commands.export.weights import ENOUGH_KEPT, Saved
from ftcli.commands.model_source import Model
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.errors import RunError, first_line
from ftcli.model.vision import load_processor
from ftcli.observer import Observer
from ftcli.recipe.models import BaseModel
from ftcli.results import Proof
from ftcli.serving.llama_cpp import SERVER, LlamaServer
from ftcli.serving.ollama import OllamaServer
from ftcli.serving.programs import SKIP_CHECK
from ftcli.serving.requests import Answer, Request

_ANSWERED = 3  # probes
_ANSWER_TOKENS = 256
_LIKELIEST = 200  # tokens at each place, of those that a server is asked about
_SURE = 0.9  # a token this likely stays the likeliest in any faithful export
_OTHER_FORMATS = {SERVER: "Serve --format transformers instead.", "Ollama": "Serve --format gguf instead."}


def measured(probes: Sequence[Probe]) -> list[Probe]:
    """Returns the probes on which the tuning is measured: the real rows, where it shows best, or else all."""
    return [probe for probe in probes if probe.is_real] or list(probes)


@dataclass(frozen=True)
class Prover:
    """Sends the probes to a program that has loaded the export, and compares what it does with training.

    It raises if the program tokenises the prompt differently from training, or misreads where an answer ends.
    """

    model: Model
    probes: Sequence[Probe]
    is_chat: bool  # the export has a chat template
    reasoning_tags: tuple[str, str] | None
    observer: Observer

    def in_transformers(self, folder: Path) -> Proof:
        """Tries the folder's tokenizer and generation config, which `transformers serve` and vLLM both go by."""
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.model.base.spec.trust_remote_code)
        found = [self._tokens_in_transformers(tokenizer, probe.request) for probe in self.probes]
        proof = self._compared("transformers", self.probes, found)
        if not self.model.stored.scores:
            is_over = EosTokenCriteria(GenerationConfig.from_pretrained(folder).eos_token_id)
            for token in self.model.trained_stop_ids:
                self._require_stop("transformers", token, bool(is_over(torch.tensor([[token]]), None)))  # type: ignore[arg-type]
        return proof

    def _tokens_in_transformers(self, tokenizer: Any, request: Request) -> Any:
        if not self.is_chat:
            return tokenizer.encode(request.text)
        messages = request.messages
        renderer = self.model.merger.renderer
        if isinstance(renderer, ChatRenderer):
            messages = list(map(renderer.chat.adapted, messages))
        options = {"tools": request.tools, "add_generation_prompt": True, **request.template_args}
        try:
            return tokenizer.apply_chat_template(messages, return_dict=False, **options)
        except TemplateError as error:
            cause = f"transformers and vLLM cannot render the chat template: {first_line(error).rstrip('.')}."
            fix = "Serve it with llama.cpp, or give the server another template. To export it, pass --no-check."
            raise RunError(f"{cause}\n  {fix}") from error

    def in_processor(self, folder: Path, probe: Probe) -> Proof:
        """Tries the folder's processor, with which servers make an image's tokens."""
        base = self.model.base
        spec = BaseModel(name=str(folder.absolute()), trust_remote_code=base.spec.trust_remote_code)
        options = {"add_generation_prompt": True, "tokenize": True, **probe.request.template_args}
        processor = load_processor(spec, base.config, "The export")
        # Not the processor's own method, which may read the settings of the video processor that it was loaded without.
        found: Any = ProcessorMixin.apply_chat_template(processor, probe.request.messages, **options)
        return self._compared("transformers' processor", [probe], [list(map(int, found[0]))])

    def in_llama_server(self, server: LlamaServer, saved: Saved) -> Proof:
        """Tries the export in llama-server: its tokens, its stopping, its reasoning, and the tuning that it keeps."""
        found = [server.tokens(probe.request, self.is_chat) for probe in self.probes]
        proof = self._compared(SERVER, self.probes, found)
        if self.probes:
            for token in self.model.trained_stop_ids:  # each is forced, since the model may not choose it
                self._require_stop(SERVER, token, server.stops(self.probes[-1].prompt, 2, forced=token))
        answered = self.probes[:_ANSWERED]
        self._count_stops(proof, [server.stops(probe.prompt, self._max_answer_tokens) for probe in answered])
        if self.is_chat and self.reasoning_tags:
            answers = [server.answer(probe.request, self._max_answer_tokens) for probe in answered]
            self._require_reasoning_apart(SERVER, answers)
        if saved.before is None or saved.before.answers is None or saved.tuned.answers is None:
            return proof

        harmless = self.model.merger.tokens.encode("a")[-1]
        served = []
        for probe in measured(self.probes):
            for length in range(len(probe.answer)):
                served.append(server.likeliest(probe.prompt + probe.answer[:length], _LIKELIEST, harmless))
        kept = share_kept_in_server(saved.before.answers, saved.tuned.answers, served)
        proof["kept"] = kept
        if kept < ENOUGH_KEPT:
            fix = "Export with more bits, and compare the answers with `ftcli evaluate --endpoint`"
            self.observer.warn(f"In {SERVER}, the export keeps only {kept:.0%} of the tuning. {fix}")
        return proof

    def in_ollama(self, server: OllamaServer, saved: Saved) -> Proof:
        """Tries the probes that Ollama accepts. It has no field for a template's arguments, and may take no tools."""
        probes = [probe for probe in self.probes if not probe.request.template_args]
        if not server.takes_tools():
            probes = [probe for probe in probes if not probe.request.has_tools]
        answers = [server.answer(probe.request, self._max_answer_tokens) for probe in probes[:_ANSWERED]]
        answers += [server.answer(probe.request, 1) for probe in probes[_ANSWERED:]]  # to count the prompt's tokens
        found = [self._tokens_in_ollama(server, *pair) for pair in zip(probes, answers, strict=True)]
        proof = self._compared("Ollama", probes, found)
        self._require_reasoning_apart("Ollama", answers)
        self._count_stops(proof, [answer.has_stopped for answer in answers[:_ANSWERED]])
        self._compare_starts(proof, server, self._sure_starts(saved, probes))
        return proof

    def _tokens_in_ollama(self, server: OllamaServer, probe: Probe, answer: Answer) -> list[int] | int:
        """Returns the prompt's tokens, or their number if only that is wrong."""
        tokens = self.model.merger.tokens
        bos = bos_ids(self.model)
        text = server.text(probe.request).removeprefix(tokens.decode(bos))  # which only a built-in renderer writes
        stop = self.model.stop_ids[0]
        # Ollama tokenises the prompt together with the reply. A special token between them keeps the two apart.
        shown = server.tokens(text + tokens.spelling(stop))
        if shown is None:
            shown = list(tokens.encode(text))
        elif stop in shown:
            last_stop = len(shown) - 1 - shown[::-1].index(stop)
            shown = shown[:last_stop]
        ids = bos + shown
        if ids == probe.prompt and answer.prompt_tokens != len(ids):
            return answer.prompt_tokens
        return ids

    def _sure_starts(self, saved: Saved, sendable: list[Probe]) -> list[tuple[Probe, list[int]]]:
        """Returns the `sendable` probes of whose answer's first tokens the run's model is sure, with those tokens."""
        if saved.tuned.answers is None:
            return []
        probes = measured(self.probes)
        starts = []
        by_probe = saved.tuned.answers.split([len(probe.answer) for probe in probes])
        for probe, logits in zip(probes, by_probe, strict=True):
            chances = logits.float().softmax(-1)[range(len(logits)), probe.answer]
            sure = probe.answer[: int((chances > _SURE).cumprod(0).sum())]  # up to the first unsure token
            ids = list(takewhile(lambda token: token not in self.model.stop_ids, sure))
            if ids and probe in sendable:
                starts.append((probe, ids))
        return starts

    def _compare_starts(self, proof: Proof, server: OllamaServer, starts: list[tuple[Probe, list[int]]]) -> None:
        """Warns if Ollama's answers begin otherwise. It computes many families with other code than llama.cpp."""
        if not starts:
            return
        tokens = self.model.merger.tokens
        wrong = []
        for probe, ids in starts:
            expected = tokens.decode(ids).rstrip("\ufffd")  # the last character may lack some of its bytes
            answer = server.continuation(server.text(probe.request), len(ids) + 4)
            if not self._words(answer).startswith(self._words(expected)):
                wrong.append(f"In {probe.source}, it says {quoted(answer)} for {quoted(expected)}")
        proof["starts"] = len(starts)
        proof["same_starts"] = len(starts) - len(wrong)
        if wrong:
            self.observer.warn(f"In Ollama, {len(wrong)} of {len(starts)} answers are not the run's. {wrong[0]}")

    def _words(self, text: str) -> str:
        """Returns `text` without the spaces and special tokens that a server may leave out."""
        return "".join(self.model.merger.tokens.special.sub("", text).split())

    def _require_reasoning_apart(self, program: str, answers: Sequence[Answer]) -> None:
        for answer in answers:
            if self.reasoning_tags and self.reasoning_tags[1] in answer.content and not answer.reasoning:
                cause = f"{program} returns the model's reasoning as part of its answer: {quoted(answer.content[:200])}"
                raise _failure(program, cause)

    @property
    def _long_answer(self) -> int:
        """Returns the length in tokens of a long answer in training."""
        known = self.model.stored.state.train_facts.get("long_answer")
        return int(self.model.stored.recipe.trainer.longest_sample or known or _ANSWER_TOKENS)

    @property
    def _max_answer_tokens(self) -> int:
        return min(_ANSWER_TOKENS, 2 * self._long_answer + 16)

    def _compared(self, program: str, probes: Sequence[Probe], found: Sequence[list[int] | int]) -> Proof:
        """Returns the proof that a program `found` each probe's tokens, and raises if it did not.

        In place of a probe's tokens, `found` may have only their number, if that is wrong.
        """
        wrong = [(probe, ids) for probe, ids in zip(probes, found, strict=True) if ids != probe.prompt]
        if wrong:
            cause = f"{program} tokenises the prompt differently from training, in {len(wrong)} of {len(probes)} chats"
            raise _failure(program, f"{cause}. In {wrong[0][0].source}, {self._first_difference(*wrong[0])}")
        return {"program": program, "chats": len(probes), "same_tokens": len(probes)}

    def _first_difference(self, probe: Probe, ids: list[int] | int) -> str:
        if isinstance(ids, int):
            return f"it makes {ids:,} tokens of the same text, and not {len(probe.prompt):,}"
        pairs = enumerate(zip(ids, probe.prompt, strict=False))
        start = next((index for index, (a, b) in pairs if a != b), min(len(ids), len(probe.prompt)))
        return f"from token {start + 1:,} it has {self._shown(ids[start:])} for {self._shown(probe.prompt[start:])}"

    def _shown(self, ids: list[int]) -> str:
        return quoted([self.model.merger.tokens.spelling(token) for token in ids[:4]])

    def _require_stop(self, program: str, token: int, stops: bool) -> None:
        if not stops:
            spelling = self.model.merger.tokens.spelling(token)
            raise _failure(program, f"{program} does not end an answer at {spelling}, as training did")

    def _count_stops(self, proof: Proof, stops: list[bool]) -> None:
        """Records in the proof how many answers ended by themselves, and warns if one had room to and did not."""
        proof["answers"] = len(stops)
        proof["stopped"] = sum(stops)
        if self.model.stored.has_chats and not all(stops) and self._max_answer_tokens >= 2 * self._long_answer:
            count = f"{stops.count(False)} of {len(stops)} answers"
            self.observer.warn(f"In {proof['program']}, {count} did not end within {self._max_answer_tokens} tokens")


def _failure(program: str, cause: str) -> RunError:
    fixes = ["Nothing was saved.", _OTHER_FORMATS.get(program), SKIP_CHECK]
    return RunError(f"{cause}.\n  {' '.join(filter(None, fixes))}")
