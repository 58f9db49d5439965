"""Generates the answers of the benchmarks. A sample ends at a stop string, and its row goes to a waiting prompt."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from pydantic import ValidationError

from ftcli.commands.model_source import Model
from ftcli.data.encode.rendering import end_of_text
from ftcli.data.encode.replies.reader import END_THINK
from ftcli.errors import InputError, listing
from ftcli.generation.episodes import one_turn_episodes
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import Ids, Prompt, Sample, SamplingParams
from ftcli.metrics.questions import reply_after
from ftcli.metrics.task import in_parts, rows_at_once
from ftcli.observer import Observer
from ftcli.recipe.sampling import Sampling
from ftcli.training.runner import ModelRunner

_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}
_ENDING = 16  # tokens of a prompt, which show whether its template has opened the model's reasoning


class AnswerSettings(NamedTuple):
    """Says how a task's answers are drawn, and at which texts they end."""

    sampling: Sampling
    stops: tuple[str, ...]


def answer_settings(task: str, generation_kwargs: Mapping[str, Any]) -> AnswerSettings:
    """Reads a task's generation_kwargs. Raises for any that our sampler cannot follow."""
    options = dict(normalize_gen_kwargs(dict(generation_kwargs)))
    stops = tuple(filter(None, options.pop("until")))
    drawing = {name: options.pop(name, None) for name in ("temperature", "top_p", "top_k")}
    if not options.pop("do_sample"):
        drawing = {"temperature": 0}
    if not drawing.get("top_k"):  # 0 is another way to write that there is no limit
        drawing.pop("top_k", None)
    drawing["max_new_tokens"] = options.pop("max_gen_toks")
    unknown = [name for name, value in options.items() if value != _WITHOUT_EFFECT.get(name)]
    if unknown:
        cause = f"--benchmark: {task} generates with {listing(unknown)}, which ftcli's sampler does not have."
        raise InputError(f"{cause}\n  Copy the task's file, and take that out of its generation_kwargs.")
    try:
        return AnswerSettings(Sampling(**{name: value for name, value in drawing.items() if value is not None}), stops)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"--benchmark: {task} has a wrong {problem['loc'][0]}: {problem['msg']}."
        raise InputError(f"{cause}\n  Correct its generation_kwargs.") from error


class _Kind(NamedTuple):
    """Prompts of one kind are sampled together. Those of a task begin alike, and that is computed once."""

    task: str
    settings: AnswerSettings
    opened_reasoning: str | None  # the prompts' end, if that leaves the model within its reasoning


class Answerer:
    """Collects prompts, and then has a model answer them all."""

    def __init__(self, model: Model, runner: ModelRunner, name: str, observer: Observer) -> None:
        self._merger = model.merger
        self._stop_ids = {*model.stop_ids, end_of_text(model.merger.tokens)}
        self._generator = LocalGenerator(runner)
        self._name = name
        self._observer = observer
        self._prompts: list[Ids] = []
        self._numbers = defaultdict[_Kind, dict[bytes, list[int]]](dict)  # of each distinct prompt's requests

    def add(self, task: str, prompt: Ids, settings: AnswerSettings) -> None:
        """Adds a request. A prompt that comes several times is computed once, and gets a sample for each."""
        opened = self._merger.renderer.replies.opened_by(self._merger.tokens.decode(prompt[-_ENDING:].tolist()))
        self._numbers[_Kind(task, settings, opened)].setdefault(prompt.tobytes(), []).append(len(self._prompts))
        self._prompts.append(prompt)

    def answers(self) -> list[str]:
        """Returns the answers in the order of the requests. One that ended within its reasoning is empty."""
        answers: dict[int, str | None] = {}
        for kind, by_prompt in self._numbers.items():
            answers |= self._answer(kind, list(by_prompt.values()))
        unfinished = sum(answer is None for answer in answers.values())
        if unfinished:
            count = f"{unfinished:,} of {len(answers):,} answers of {self._name}"
            self._observer.warn(
                f"{count} ended before their reasoning did, so they count as empty. Raise the task's max_gen_toks"
            )
        return [answers[number] or "" for number in range(len(answers))]

    def _answer(self, kind: _Kind, requests: list[list[int]]) -> dict[int, str | None]:
        """Returns the answers by their requests' numbers. `requests` has the numbers of each distinct prompt."""
        sampling, stops = kind.settings
        ending = self._prompts[requests[0][0]].tolist()
        params = SamplingParams(sampling, self._stop_ids, stops_after=partial(self._has_stop, ending, stops))
        answers: dict[int, str | None] = {}
        what = f"Answering {kind.task} with {self._name}"
        for part in in_parts(len(requests), what, self._observer, rows_at_once(self._generator.runner)):
            prompts = []
            numbers: list[int] = []
            for same in (requests[index] for index in part):
                seeds = [(len(answers) + len(numbers) + repeat,) for repeat in range(len(same))]
                prompts.append(Prompt(self._prompts[same[0]], seeds, sampling.max_new_tokens))
                numbers += same
            samples = self._generator.submit(one_turn_episodes(prompts), params)()
            for number, sample in zip(numbers, samples, strict=True):
                answers[number] = self._text(ending, stops, sample)
        return answers

    def _has_stop(self, prompt: list[int], stops: tuple[str, ...], sample: Sample) -> bool:
        """Returns whether a sample's answer has reached a stop string. Its reasoning may have any number of them."""
        if not stops:
            return False
        decode = self._merger.tokens.decode
        reach = 1 + max(len(stop.encode()) for stop in stops)  # a token is at least a byte
        latest = decode(sample.ids[-reach:])
        if not any(stop in latest for stop in stops):
            return False
        answer = self._without_reasoning(prompt, decode(sample.ids)) or ""
        return any(stop in answer for stop in stops)

    def _text(self, prompt: list[int], stops: tuple[str, ...], sample: Sample) -> str | None:
        """Returns a sample's answer up to its first stop string, or None if it ended within its reasoning."""
        tokens = self._merger.tokens
        ids = sample.ids[:-1] if sample.ids[-1] in self._stop_ids else sample.ids
        whole = tokens.decode(ids)
        answer = self._without_reasoning(prompt, whole)
        if answer is None:
            return None
        if answer == whole:
            answer = tokens.tokenizer.decode(ids, skip_special_tokens=True)
        return str(postprocess_generated_text(answer, list(stops), None))

    def _without_reasoning(self, prompt: list[int], text: str) -> str | None:
        """Returns what follows the reasoning, or None if that has not ended. A text without any stays as it is."""
        reply = reply_after(self._merger, prompt, text)
        if reply.answer is None or reply.reasoning or END_THINK in text:
            return reply.output
        return text
