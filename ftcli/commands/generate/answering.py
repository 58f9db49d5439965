"""A model's answers, or a reward model's scores: for one prompt, a file of them, or a conversation."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from ftcli.build.agent import build_agent, describe_tools
from ftcli.commands.generate.prompts import EncodedPrompt, PromptEncoder
from ftcli.commands.saved_run import Model, open_model, open_saved_run
from ftcli.data.encode.prompts import conversation_of
from ftcli.data.encode.tokens import MARK
from ftcli.data.example import Example, numbered
from ftcli.data.formats.conversation import Message, Part, PromptRow, Row
from ftcli.errors import InputError
from ftcli.generation.agent import Agent, Dialogue
from ftcli.generation.local import LocalGenerator
from ftcli.generation.rollout import EVALUATION, RolloutRequest, Rollouts
from ftcli.generation.types import ChatCache, Episode, Prompt, Sample, SamplingParams
from ftcli.metrics.choices import Choices, build_choices
from ftcli.metrics.questions import Response
from ftcli.metrics.task import in_parts
from ftcli.model.base import is_classifier
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe.flags import choices_of, sampling_of
from ftcli.recipe.sampling import Sampling
from ftcli.results import Answer
from ftcli.rewards.tool_health import ToolHealth
from ftcli.rewards.toolbox import Session


def rollouts_of(model: Model, sampling: Sampling, seed: int) -> Rollouts:
    """What draws a trained model's samples, with its stop tokens and its format of reply."""
    config = model.base.text_config
    settings = SamplingParams(sampling, model.stop_ids, config.vocab_size)
    tokens = model.merger.tokens
    replies = model.merger.renderer.replies
    return Rollouts(settings, context_length(config), seed, tokens, replies)


@dataclass
class Answerer:
    """A trained model that answers prompts, and the conversation so far. It loads its weights at the first."""

    model: Model
    encoder: PromptEncoder
    sampling: Sampling
    seed: int
    observer: Observer
    choices: Choices | None = None
    agent: Agent | None = None
    history: list[Message] = field(default_factory=list)
    _turns: int = 0
    _chat_cache: ChatCache = field(default_factory=ChatCache)
    _session: Session | None = None  # of the agent, in this conversation
    _generator: LocalGenerator | None = None

    def load(self, examples: Sequence[Example] = ()) -> LocalGenerator:
        """A run that had no images is loaded again for the first."""
        if not self.model.base.sees_images and any(example.image_ids for example in examples):
            self.model = self.model.for_images()
            self._generator = None
            self._chat_cache = ChatCache()
        self._generator = self._generator or LocalGenerator(self.model.load(self.observer))
        return self._generator

    def rows(self, asked: Sequence[EncodedPrompt]) -> Iterator[Answer]:
        """In the file's order, as they are made."""
        examples = [one.example or Example("", ()) for one in asked]
        cut = 0
        for part in in_parts(len(asked), "Answering", self.observer, self.load(examples).runner):
            made = iter(self._answers([row for row in part if asked[row].example], examples, EVALUATION))
            for record, example, error in (asked[row] for row in part):
                answer: Answer = next(made) if example else {"error": error}
                cut += answer.get("stopped") is False
                yield {"source": record.source, "columns": record.fields, **answer}
        if cut:
            self.observer.warn(f"{cut:,} answers were cut off; raise --max-new-tokens for longer ones")

    def each(
        self, prompts: Sequence[str | None], values: Mapping[str, str], answer: str | None, images: Sequence[str] = ()
    ) -> list[Answer]:
        """Conversations of one turn, which are answered together."""
        examples = [self.encoder.one(self._typed(prompt, values, answer, images)) for prompt in prompts]
        answers = []
        for part in in_parts(len(examples), "Answering", self.observer, self.load(examples).runner):
            answers += self._answers(list(part), examples, EVALUATION)
        if cut := sum(one.get("stopped") is False for one in answers):
            which = "The answer was" if len(answers) == 1 else f"{cut:,} answers were"
            self.observer.warn(f"{which} cut off; raise --max-new-tokens for more")
        return answers

    def _typed(self, prompt: str | None, values: Mapping[str, str], answer: str | None, images: Sequence[str]) -> Row:
        if not isinstance(prompt, str | None):
            raise InputError(f"The prompt is a {type(prompt).__name__}.\n  Give text, or rows of messages as data.")
        if (answer is not None) != self.model.stored.scores:
            cause = "A reward model scores an answer" if answer is None else "Only a reward model takes an answer"
            raise InputError(f"{cause}.\n  {'Give one with' if answer is None else 'Leave out'} --answer.")
        return self.encoder.typed(prompt, values, answer, images, follows=bool(self.history))

    def say(
        self,
        prompt: str | None,
        values: Mapping[str, str],
        answer: str | None = None,
        stream: Callable[[str], None] | None = None,
        images: Sequence[str] = (),
    ) -> Answer:
        """The next turn. Without a chat template, and for a reward model, each turn stands alone."""
        row = self._typed(prompt, values, answer, images)
        said = list[Message]()
        if isinstance(row, PromptRow) and self.encoder.merger.renderer.template:
            said = [*self.history, *(m for m in row.prompt.messages if m.role != "system" or not self.history)]
            row = row._replace(prompt=row.prompt._replace(messages=tuple(said)))
        if self.agent:
            result = self._say_to_agent(self.agent, self.encoder.one(row), stream)
        else:
            self.load(examples := [self.encoder.one(row)])
            (result,) = self._answers([0], examples, self._turns, stream)
        self._turns += 1
        if result.get("stopped") is False and not stream:
            self.observer.warn("The answer was cut off; raise --max-new-tokens for a longer one")
        if said and not self.agent:
            self.history = [*said, _as_message(result)]
        return result

    def _answers(
        self, rows: list[int], examples: Sequence[Example], turn: int, stream: Callable[[str], None] | None = None
    ) -> list[Answer]:
        if self.model.stored.scores:
            totals = iter(self.load().runner.totals([examples[row] for row in rows]).tolist())
            return [_scored([next(totals) for _ in examples[row].sequences]) for row in rows]
        if self.choices:
            return list(map(_generated, self.choices.choose(self.load().runner, [examples[row] for row in rows])))
        rollouts = self._rollouts(self._stream(examples[0], stream))
        drawn = rollouts.generate(self.load(), RolloutRequest(numbered(examples, rows), turn, 1)) if rows else []
        if isinstance(rollouts.params.on_token, _Stream):
            rollouts.params.on_token.flush(drawn[0].text)
        return list(map(_generated, map(Response.of, drawn)))

    def _stream(self, prompt: Example, write: Callable[[str], None] | None) -> "_Stream | None":
        return _Stream(self._rollouts(None), prompt, write) if write else None

    def _rollouts(self, watch: Callable[[Sample], None] | None) -> Rollouts:
        rollouts = rollouts_of(self.model, self.sampling, self.seed)
        params = rollouts.params._replace(chat_cache=self._chat_cache, on_token=watch)
        return replace(rollouts, params=params, agent=self.agent)

    def _say_to_agent(self, agent: Agent, example: Example, write: Callable[[str], None] | None) -> Answer:
        """The person is the user, so the environment is not. It is reset once for the whole conversation."""
        stream = self._stream(example, write)
        rollouts = self._rollouts(stream)
        first = Prompt(example.sequences[0].ids, [(self.seed, self._turns, 0, 0)], self.sampling.max_new_tokens)

        def episode() -> Episode[Dialogue]:
            chat = conversation_of(example)
            if self._session is None or not self.history:
                if self._session:
                    self._session.close()
                self._session = Session(agent.toolbox, example.source)
                chat = yield from agent.begin(self._session, example, (self.seed,))
            rollout = Dialogue(agent, self._session, chat, answers_as_user=False)
            if stream:
                rollout.on_answers = lambda results: stream.end_turn(rollout.turns[-1].text, results)
            yield from rollout.play(first, rollouts.read)
            return rollout

        (rollout,) = self.load().submit([[episode()]], rollouts.params._replace(multi_turn=True))()
        agent.health.record(rollout.transcript.attempts)
        self.history = list(rollout.chat.messages)
        return _generated(Response.of(rollouts.drawn(example, rollout.turns, rollout.transcript)))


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
    stored = open_saved_run(run, base_model, observer.warn)
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed: {seed} is out of range.\n  Write a number from 0 to {2**32 - 1}.")
    if stored.scores and any(value is not None for value in flags.values()):
        raise InputError("A reward model samples nothing.\n  Leave the sampling flags out.")
    trained = stored.recipe.trainer.sampling_options or Sampling()
    sampling = sampling_of(Sampling(max_new_tokens=trained.max_new_tokens, temperature=0), flags)
    model = open_model(stored, tuned=not base)
    if stored.scores and base and not is_classifier(model.base.config):
        raise InputError("--base: this run's base model gives no scores.\n  Leave the flag out.")
    if stored.recipe.trainer.agent_options:
        stored.check_code(observer.warn, rewards=False)
    tools = describe_tools(stored.recipe)
    encoder = PromptEncoder(model, system, observer, tools)
    if not (wanted := choices_of(choices)):
        closing = ExitStack()
        agent = build_agent(stored.recipe, encoder.merger, tools, closing, ToolHealth(observer.warn))
        answerer = Answerer(model, encoder, sampling, seed, observer, agent=agent)
        weakref.finalize(answerer, closing.close)
        return answerer
    if stored.scores or not stored.has_chats or tools:
        raise InputError("--choices: this run was not trained to answer prompts.\n  Leave the flag out.")
    if any(value is not None for value in flags.values()):
        raise InputError("With --choices, nothing is sampled.\n  Leave the sampling flags out.")
    labels = build_choices(wanted, stored.state.labels or (), model.merger, observer.warn)
    return Answerer(model, encoder, sampling, seed, observer, labels)


def _generated(response: Response) -> Answer:
    answer: Answer = {"generated": response.text, "stopped": response.stopped}
    if response.transcript:
        answer["generated_messages"] = response.transcript.messages
    if response.probabilities:
        answer["generated_probability"] = max(response.probabilities.values())
        answer["generated_probabilities"] = response.probabilities
    if (reply := response.reply).answer != response.text:
        answer["generated_reasoning"] = reply.reasoning
        answer["generated_answer"] = reply.answer
        answer["generated_calls"] = reply.call_text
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

    def end_turn(self, text: str, results: list[Message]) -> None:
        """Of an agent. Its tools' results are shown before its next turn."""
        self.flush(text)
        if results:
            self.write("".join(f"\n[{result.name}] {result.content}" for result in results) + "\n")
        self.written = 0
