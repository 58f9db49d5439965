"""Builds gkd's teacher of the kind that the recipe asks for: in memory, on a server or in the cache."""

import gc
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from ftcli.build.config import BuildContext
from ftcli.build.model import build_frozen
from ftcli.build.run_models import TEACHER
from ftcli.build.teacher_prompts import context_fingerprint
from ftcli.build.tokenizer import base_and_merger
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example
from ftcli.disk import cache
from ftcli.errors import InputError
from ftcli.forward.head.top_k import Likeliest, TopK
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import Episode, Ids, Prompt, SamplingParams, TextGenerator
from ftcli.generation.vllm_teacher import ServedScores, TeacherClient
from ftcli.model.adapter import can_switch_off, switched_off
from ftcli.model.base import ModelInfo
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Gkd, TeacherServer
from ftcli.runs.state import Identity
from ftcli.trainers.teachers import Teacher, TeacherView, TopKScores, TopKTeacher, WholeTeacher
from ftcli.training import teacher_scores
from ftcli.training.runner import ModelRunner
from ftcli.training.teacher_scores import StoredScores, top_k_of
from ftcli.version import installed_version

T = TypeVar("T")
_Mode = Callable[[], AbstractContextManager[Any]]  # within which a runner computes the teacher


class TeacherBuilder:
    """Loads or connects to the teacher when it is first needed, and only once."""

    def __init__(self, context: BuildContext, options: Gkd) -> None:
        self.context = context
        self.options = options
        self.view = context.models.teacher_prompts or TeacherView()
        self._without_weights: TopKScores | None = None  # a server's scores, or the cache's

    @cached_property
    def info(self) -> ModelInfo:
        """Returns the named teacher, or else the student as it was before training."""
        return self.context.models.frozen.get(TEACHER) or base_and_merger(self._before_training)[0]

    @property
    def _before_training(self) -> Recipe:
        """Returns the recipe with the model that the run began with. Under `evaluate` it names the trained one."""
        written = self.context.config.written
        return self.context.recipe.model_copy(update={"base_model": written.base_model, "adapter": written.adapter})

    @property
    def _has_own_tokens(self) -> bool:
        return self.options.teacher_tokenizer == "own"

    @property
    def readers(self) -> list[ModelInfo]:
        """Returns the teacher if it reads the student's token ids, so that samples must suit it too."""
        return [self.info] if self.options.teacher and not self._has_own_tokens else []

    @property
    def _student_vocabulary(self) -> int:
        """Returns how many of the student's ids the loss covers. Any that only one head has are padding."""
        return int(min(model.text_config.vocab_size for model in (self.context.models.base, *self.readers)))

    @property
    def _readout(self) -> Likeliest:
        assert self.options.top_k is not None
        vocabulary = self.info.text_config.vocab_size if self._has_own_tokens else self._student_vocabulary
        return Likeliest(min(self.options.top_k, vocabulary), float(self.options.temperature), vocabulary)

    @cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self.info.tokenizer) if self._has_own_tokens else self.context.models.merger.tokens

    @cached_property
    def runner(self) -> ModelRunner:
        """Returns the teacher's own weights, which then stay in memory."""
        return self._load()

    def _load(self) -> ModelRunner:
        context = self.context
        is_student = not self.options.teacher
        return build_frozen(self.info, self._before_training, self._tokens, context.ranks, context.observer, is_student)

    def prepare(self, rows: Iterable[Example], identity: Identity) -> None:
        """Runs before the student loads. It checks the context and a server, or stores the scores of these rows."""
        for key, digest in context_fingerprint(self.context.recipe).items():
            if identity.fingerprints.get(key) != digest:
                cause = f"{key}: {self.options.teacher_context_file} has changed since training."
                raise InputError(f"{cause}\n  Put the earlier text back.")
        if self._without_weights:
            return
        if self.options.teacher_server:
            self._without_weights = self._connect(self.options.teacher_server)
        elif self.options.teacher_stored:
            folder = cache.entry("teacher", self._made_from(identity))
            stored = StoredScores(folder, self.context.ranks, self.context.observer)
            stored.fill(map(self.view.for_teacher, rows), lambda: partial(top_k_of, self._load(), self._readout))
            self._without_weights = stored
            gc.collect()

    def _made_from(self, identity: Identity) -> list[object]:
        """Returns all that decides a sequence's scores, for the cache's key."""
        spec = self.info.spec
        keys = [TEACHER] if self.options.teacher else ["base_model", "adapter.path"]
        weights = [None if spec.is_local else spec.name, *map(identity.fingerprints.get, keys)]
        arithmetic = self.context.recipe.trainer.precision, self.context.recipe.trainer.tf32, spec.rounding
        versions = teacher_scores.FORMAT_VERSION, installed_version("transformers")
        new_tokens = self.context.recipe.preprocessing.new_special_tokens
        return [weights, new_tokens, arithmetic, vars(self._readout), versions]

    def _connect(self, server: TeacherServer) -> ServedScores:
        name = server.api_key_variable
        key = os.environ.get(name) if name else None
        if name and not key:
            fix = "Set it. That key takes the name of a variable, and never the key itself."
            raise InputError(f"trainer.teacher_server.api_key_variable: the variable is not set.\n  {fix}")
        client = TeacherClient(server.url, server.timeout, key)
        self.context.closing.callback(client.closed.set)
        k = min(self.options.top_k or 0, self.info.text_config.vocab_size)
        return ServedScores.connect(client, server.model, k, self._tokens, self._readout.vocabulary, self.context.ranks)

    def teacher(self, policy: ModelRunner) -> Teacher:
        """Returns the Teacher of this student. `prepare` must have been called."""
        if self.options.top_k is None:
            return WholeTeacher(self.runner.head)
        scores = self._without_weights if not self.options.keeps_teacher else self._live_scores(policy)
        assert scores is not None
        return TopKTeacher(scores, self.view, vocabulary=self._student_vocabulary, device=policy.scorer.device)

    def _live_scores(self, policy: ModelRunner) -> TopKScores:
        runner, mode = self._in_memory(policy)

        def scores(examples: Sequence[Example]) -> list[TopK]:
            with mode():
                return top_k_of(runner, self._readout, examples)

        return scores

    def _in_memory(self, policy: ModelRunner) -> tuple[ModelRunner, _Mode]:
        """Returns the runner that computes the teacher. Under a new adapter, the student is its own teacher."""
        model = policy.scorer.model
        trains = any(weight.requires_grad for weight in model.parameters())  # or it is unknown what has been trained
        if not self.options.teacher and trains and can_switch_off(model, self.context.recipe.removable_adapter):
            return policy, partial(switched_off, model)
        return self.runner, nullcontext

    def generator(self, policy: ModelRunner) -> Callable[[Sequence[Example]], TextGenerator] | None:
        """Returns what gives the teacher's generator for some rows, or None if the teacher does not sample."""
        if not self.options.teacher_samples:
            return None
        runner, mode = self._in_memory(policy)
        local = LocalGenerator(runner)
        prompts = self.context.models.teacher_prompts
        if not prompts:
            return lambda rows: local
        return lambda rows: _WithPrompts(local, mode, list(map(prompts.to_sample_from, rows)))


@dataclass(frozen=True)
class _WithPrompts:
    """This generator draws each row's sample after the teacher's prompt. Its episode still has the student's."""

    generator: LocalGenerator
    mode: _Mode
    prompts: list[Ids]  # one for each group

    def submit(self, groups: Sequence[Sequence[Episode[T]]], params: SamplingParams) -> Callable[[], list[T]]:
        pairs = zip(groups, self.prompts, strict=True)
        wait = self.generator.submit([[_after(ids, episode) for episode in group] for group, ids in pairs], params)
        with self.mode():
            results = wait()
        return lambda: results

    def sync_weights(self, step: int) -> None:
        """Does nothing, because the teacher does not change."""

    def metrics(self) -> dict[str, float]:
        return {}


def _after(ids: Ids, episode: Episode[T]) -> Episode[T]:
    """Runs an episode of one turn, with its sample drawn after `ids`."""
    prompt = next(episode)
    assert isinstance(prompt, Prompt)
    sample = yield prompt._replace(ids=ids)
    try:
        episode.send(sample)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("gkd's episodes have one turn")
