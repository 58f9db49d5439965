"""A model's answers, or a reward model's scores: for one prompt, a file of them, or a conversation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ftcli.commands.generate.prompts import EncodedPrompt, PromptEncoder
from ftcli.commands.trained import Model, open_model, open_stored
from ftcli.data.encode.tokens import MARK
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Message, Part, PromptRow, Row
from ftcli.errors import InputError
from ftcli.metrics.choices import Choices, build_choices
from ftcli.metrics.questions import Response
from ftcli.metrics.task import in_parts
from ftcli.model.base import is_classifier
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe.flags import choices_of, sampling_of
from ftcli.recipe.trainers import Sampling
from ftcli.results import Answer
from ftcli.sampling.sampler import Remembered, Sample, Settings
from ftcli.trainers.rollouts import EVALUATION, Drawn, Rollouts
from ftcli.training.micro_batches import MicroBatchRunner


def rollouts_of(model: Model, sampling: Sampling, seed: int) -> Rollouts:
    """What draws a trained model's samples, with its stop tokens and its format of reply."""
    config = model.base.text_config
    settings = Settings(sampling, model.stop_ids, config.vocab_size)
    tokens = model.merger.tokens
    replies = model.merger.renderer.replies
    return Rollouts(settings, context_length(config), seed, tokens, replies, lambda samples: None)


@dataclass
class Answerer:
    """A trained model that answers prompts, and the conversation so far. It loads its weights at the first."""

    model: Model
    encoder: PromptEncoder
    sampling: Sampling
    seed: int
    observer: Observer
    choices: Choices | None = None
    history: list[Message] = field(default_factory=list)
    _turns: int = 0
    _remembered: Remembered = field(default_factory=Remembered)
    _runner: MicroBatchRunner | None = None

    def load(self) -> MicroBatchRunner:
        self._runner = self._runner or self.model.load(self.observer)
        return self._runner

    def rows(self, asked: Sequence[EncodedPrompt]) -> Iterator[Answer]:
        """In the file's order, as they are made."""
        examples = [one.example or Example("", ()) for one in asked]
        cut = 0
        for part in in_parts(len(asked), "Answering", self.observer, self.load()):
            made = iter(self._answers([row for row in part if asked[row].example], examples, EVALUATION))
            for record, example, error in (asked[row] for row in part):
                answer: Answer = next(made) if example else {"error": error}
                cut += answer.get("stopped") is False
                yield {"source": record.source, "columns": record.fields, **answer}
        if cut:
            self.observer.warn(f"{cut:,} answers were cut off; raise --max-new-tokens for longer ones")

    def each(self, prompts: Sequence[str | None], values: Mapping[str, str], answer: str | None) -> list[Answer]:
        """Conversations of one turn, which are answered together."""
        examples = [self.encoder.one(self._typed(prompt, values, answer)) for prompt in prompts]
        answers = []
        for part in in_parts(len(examples), "Answering", self.observer, self.load()):
            answers += self._answers(list(part), examples, EVALUATION)
        if cut := sum(one.get("stopped") is False for one in answers):
            which = "The answer was" if len(answers) == 1 else f"{cut:,} answers were"
            self.observer.warn(f"{which} cut off; raise --max-new-tokens for more")
        return answers

    def _typed(self, prompt: str | None, values: Mapping[str, str], answer: str | None) -> Row:
        if not isinstance(prompt, str | None):
            raise InputError(f"The prompt is a {type(prompt).__name__}.\n  Give text, or rows of messages as data.")
        if (answer is not None) != self.model.stored.scores:
            cause = "A reward model scores an answer" if answer is None else "Only a reward model takes an answer"
            raise InputError(f"{cause}.\n  {'Give one with' if answer is None else 'Leave out'} --answer.")
        return self.encoder.typed(prompt, values, answer)

    def say(
        self,
        prompt: str | None,
        values: Mapping[str, str],
        answer: str | None = None,
        stream: Callable[[str], None] | None = None,
    ) -> Answer:
        """The next turn. Without a chat template, and for a reward model, each turn stands alone."""
        row = self._typed(prompt, values, answer)
        said = list[Message]()
        if isinstance(row, PromptRow) and self.encoder.merger.renderer.template:
            said = [*self.history, *(m for m in row.prompt.messages if m.role != "system" or not self.history)]
            row = row._replace(prompt=row.prompt._replace(messages=tuple(said)))
        (result,) = self._answers([0], [self.encoder.one(row)], self._turns, stream)
        self._turns += 1
        if result.get("stopped") is False and not stream:
            self.observer.warn("The answer was cut off; raise --max-new-tokens for a longer one")
        if said:
            self.history = [*said, _as_message(result)]
        return result

    def _answers(
        self, rows: list[int], examples: Sequence[Example], turn: int, stream: Callable[[str], None] | None = None
    ) -> list[Answer]:
        if self.model.stored.scores:
            totals = iter(self.load().totals([examples[row] for row in rows]).tolist())
            return [_scored([next(totals) for _ in examples[row].sequences]) for row in rows]
        if self.choices:
            return list(map(_generated, self.choices.choose(self.load(), [examples[row] for row in rows])))
        rollouts = rollouts_of(self.model, self.sampling, self.seed)
        rollouts = replace(rollouts, settings=rollouts.settings._replace(remembered=self._remembered))
        if stream:
            watch = _Stream(rollouts, examples[0], stream)
            rollouts = replace(rollouts, settings=rollouts.settings._replace(watch=watch))
        drawn: list[Drawn] = rollouts.draw(self.load().sample, rows, examples, turn, 1) if rows else []
        if stream:
            watch.flush(drawn[0].text)
        return list(map(_generated, map(Response.of, drawn)))


def open_answerer(
    run: Path,
    base_model: Path | None,
    base: bool,
    system: str | None,
    flags: Mapping[str, float | None],
    seed: int,
    observer: Observer,
    choices: str | Sequence[str] | None = None,
) -> Answerer:
    """Opens a run's tuned model, or its `base`, and checks the sampling flags."""
    stored = open_stored(run, base_model, observer.warn)
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed: {seed} is out of range.\n  Write a number from 0 to {2**32 - 1}.")
    if stored.scores and any(value is not None for value in flags.values()):
        raise InputError("A reward model samples nothing.\n  Leave the sampling flags out.")
    trained = stored.recipe.trainer.sampling_options or Sampling()
    sampling = sampling_of(Sampling(max_new_tokens=trained.max_new_tokens, temperature=0), flags)
    model = open_model(stored, tuned=not base)
    if stored.scores and base and not is_classifier(model.base.config):
        raise InputError("--base: this run's base model gives no scores.\n  Leave the flag out.")
    encoder = PromptEncoder(model, system, observer)
    if not (wanted := choices_of(choices)):
        return Answerer(model, encoder, sampling, seed, observer)
    if stored.scores or not stored.has_chats:
        raise InputError("--choices: this run was not trained to answer prompts.\n  Leave the flag out.")
    if any(value is not None for value in flags.values()):
        raise InputError("With --choices, nothing is sampled.\n  Leave the sampling flags out.")
    labels = build_choices(wanted, stored.state.labels or (), model.merger, observer.warn)
    return Answerer(model, encoder, sampling, seed, observer, labels)


def _generated(response: Response) -> Answer:
    answer: Answer = {"generated": response.text, "stopped": response.stopped}
    if response.probabilities:
        answer["generated_probability"] = max(response.probabilities.values())
        answer["generated_probabilities"] = response.probabilities
    if (reply := response.reply).answer != response.text:
        answer["generated_reasoning"] = reply.reasoning
        answer["generated_answer"] = reply.answer
        answer["generated_calls"] = reply.calls
    return answer


def _as_message(answer: Answer) -> Message:
    """In its parts, so that the template decides what later turns see of the reasoning."""
    text = answer.get("generated_answer", answer["generated"]) or ""
    text = text + answer.get("generated_calls", "")
    reasoning = answer.get("generated_reasoning", "")
    return Message("assistant", (Part(text.replace(MARK, "")),), reasoning=reasoning.replace(MARK, ""))


def _scored(scores: list[float]) -> Answer:
    return {"score": scores[0]} if len(scores) == 1 else {"chosen_score": scores[0], "rejected_score": scores[1]}


@dataclass
class _Stream:
    rollouts: Rollouts
    prompt: Example
    write: Callable[[str], None]
    written: int = 0

    def __call__(self, sample: Sample) -> None:
        """Holds back a character whose bytes have not all been drawn."""
        self.flush(self.rollouts.text(self.prompt.sequences[0].ids, sample).rstrip("\ufffd"))

    def flush(self, text: str) -> None:
        if len(text) > self.written:
            self.write(text[self.written :])
            self.written = len(text)
