"""This module gets a model's answers, or a reward model's scores, for typed prompts, a file, or a conversation."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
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
from ftcli.generation.rollout import EVALUATION, Rollout, RolloutRequest, Rollouts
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


@dataclass
class Answerer:
    """This answers prompts with a trained model, and keeps the conversation. It loads the weights on first use."""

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
        """Returns the loaded model's generator. A run that had no images is loaded again if `examples` have some."""
        if not self.model.base.sees_images and any(example.image_ids for example in examples):
            self.model = self.model.for_images()
            self._generator = None
            self._chat_cache = ChatCache()
        self._generator = self._generator or LocalGenerator(self.model.load(self.observer))
        return self._generator

    def rows(self, prompts: Sequence[EncodedPrompt]) -> Iterator[Answer]:
        """Yields an answer or an error for each row of a file, in order, as they are made."""
        examples = [prompt.example or Example("", ()) for prompt in prompts]
        cut_off = 0
        for rows in in_parts(len(prompts), "Answering", self.observer, self.load(examples).runner):
            answers = iter(self._answers([row for row in rows if prompts[row].example], examples, EVALUATION))
            for row in rows:
                record, example, error = prompts[row]
                answer: Answer = next(answers) if example else {"error": error}
                if answer.get("stopped") is False:
                    cut_off += 1
                yield {"source": record.source, "columns": record.fields, **answer}
        if cut_off:
            self.observer.warn(f"{cut_off:,} answers were cut off; raise --max-new-tokens for longer ones")

    def each(
        self, prompts: Sequence[str | None], values: Mapping[str, str], answer: str | None, images: Sequence[str] = ()
    ) -> list[Answer]:
        """Returns an answer to each typed prompt. They are separate conversations, which are answered together."""
        examples = [self.encoder.checked_example(self._typed(prompt, values, answer, images)) for prompt in prompts]
        results = []
        for rows in in_parts(len(examples), "Answering", self.observer, self.load(examples).runner):
            results += self._answers(list(rows), examples, EVALUATION)
        cut_off = sum(result.get("stopped") is False for result in results)
        if cut_off:
            which = "The answer was" if len(results) == 1 else f"{cut_off:,} answers were"
            self.observer.warn(f"{which} cut off; raise --max-new-tokens for more")
        return results

    def _typed(self, prompt: str | None, values: Mapping[str, str], answer: str | None, images: Sequence[str]) -> Row:
        if not isinstance(prompt, str | None):
            raise InputError(f"The prompt is a {type(prompt).__name__}.\n  Give text, or rows of messages as data.")
        if answer is None and self.model.stored.scores:
            raise InputError("A reward model scores an answer.\n  Give one with --answer.")
        if answer is not None and not self.model.stored.scores:
            raise InputError("Only a reward model takes an answer.\n  Leave out --answer.")
        return self.encoder.typed(prompt, values, answer, images, follows=bool(self.history))

    def say(
        self,
        prompt: str | None,
        values: Mapping[str, str],
        answer: str | None = None,
        stream: Callable[[str], None] | None = None,
        images: Sequence[str] = (),
    ) -> Answer:
        """Returns the answer to the conversation's next turn, and gives `stream` each piece of it as it is drawn.

        Without a chat template, and for a reward model, each turn stands alone.
        """
        row = self._typed(prompt, values, answer, images)
        messages = list[Message]()
        if isinstance(row, PromptRow) and self.encoder.merger.renderer.template:
            messages = list(self.history)
            messages += [message for message in row.prompt.messages if message.role != "system" or not self.history]
            row = row._replace(prompt=row.prompt._replace(messages=tuple(messages)))
        example = self.encoder.checked_example(row)
        if self.agent:
            result = self._say_to_agent(self.agent, example, stream)
        else:
            self.load([example])
            (result,) = self._answers([0], [example], self._turns, stream)
            if messages:
                self.history = [*messages, _as_message(result)]
        self._turns += 1
        if result.get("stopped") is False and not stream:
            self.observer.warn("The answer was cut off; raise --max-new-tokens for a longer one")
        return result

    def _answers(
        self, rows: list[int], examples: Sequence[Example], turn: int, write: Callable[[str], None] | None = None
    ) -> list[Answer]:
        """Scores, classifies or continues the examples at `rows`. The rows and `turn` go into the samples' seeds."""
        generator = self.load()
        prompts = numbered(examples, rows)
        if self.model.stored.scores:
            totals = iter(generator.runner.totals(prompts).tolist())
            return [_scored([next(totals) for _ in prompt.sequences]) for prompt in prompts]
        if self.choices:
            return list(map(_generated, self.choices.choose(generator.runner, prompts)))
        rollouts, stream = self._rollouts(examples[0], write)
        results = rollouts.generate(generator, RolloutRequest(prompts, turn, 1))
        if stream:
            stream.flush(results[0].text)
        return [_generated(Response.of(rollout)) for rollout in results]

    def _rollouts(self, prompt: Example, write: Callable[[str], None] | None) -> tuple[Rollouts, "_Stream | None"]:
        """Returns what generates the answers, and with `write`, the stream that is shown the prompt's new tokens."""
        config = self.model.base.text_config
        merger = self.model.merger
        params = SamplingParams(self.sampling, self.model.stop_ids, config.vocab_size, chat_cache=self._chat_cache)
        replies = merger.renderer.replies
        rollouts = Rollouts(params, context_length(config), self.seed, merger.tokens, replies, self.agent)
        if not write:
            return rollouts, None
        stream = _Stream(partial(rollouts.text, prompt.sequences[0].ids), write)
        return replace(rollouts, params=params._replace(on_token=stream.show)), stream

    def _say_to_agent(self, agent: Agent, example: Example, write: Callable[[str], None] | None) -> Answer:
        """Runs the agent until it stops calling tools.

        The person is the user, so the environment is not. It is reset once for the whole conversation.
        """
        rollouts, stream = self._rollouts(example, write)
        first = Prompt(example.sequences[0].ids, [(self.seed, self._turns, 0, 0)], self.sampling.max_new_tokens)

        def episode() -> Episode[Dialogue]:
            chat = conversation_of(example)
            if self._session is None or not self.history:
                if self._session:
                    self._session.close()
                self._session = Session(agent.toolbox, example.source)
                chat = yield from agent.begin(self._session, example, (self.seed,))
            dialogue = Dialogue(agent, self._session, chat, answers_as_user=False)
            if stream:
                dialogue.on_answers = lambda results: stream.end_turn(dialogue.turns[-1].text, results)
            yield from dialogue.play(first, rollouts.read)
            return dialogue

        wait = self.load().submit([[episode()]], rollouts.params._replace(multi_turn=True))
        (dialogue,) = wait()
        agent.health.record(dialogue.transcript.attempts)
        self.history = list(dialogue.chat.messages)
        return _generated(Response.of(Rollout.of(example, dialogue.turns, dialogue.transcript)))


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
    has_flags = any(value is not None for value in flags.values())
    if stored.scores and has_flags:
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
    wanted = choices_of(choices)
    if not wanted:
        closing = ExitStack()
        agent = build_agent(stored.recipe, encoder.merger, tools, closing, ToolHealth(observer.warn))
        answerer = Answerer(model, encoder, sampling, seed, observer, agent=agent)
        weakref.finalize(answerer, closing.close)
        return answerer
    if stored.scores or not stored.has_chats or tools:
        raise InputError("--choices: this run was not trained to answer prompts.\n  Leave the flag out.")
    if has_flags:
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
    reply = response.reply
    if reply.answer != response.text:
        answer["generated_reasoning"] = reply.reasoning
        answer["generated_answer"] = reply.answer
        answer["generated_calls"] = reply.call_text
    return answer


def _as_message(answer: Answer) -> Message:
    """Returns an answer as a message with its reasoning apart, so that the template decides what later turns see."""
    text = answer.get("generated_answer", answer["generated"]) or ""
    text = text + answer.get("generated_calls", "")
    reasoning = answer.get("generated_reasoning", "")
    return Message("assistant", (Part(text.replace(MARK, "")),), reasoning=reasoning.replace(MARK, ""))


def _scored(scores: list[float]) -> Answer:
    if len(scores) == 1:
        return {"score": scores[0]}
    return {"chosen_score": scores[0], "rejected_score": scores[1]}


@dataclass
class _Stream:
    """This writes out a sample's text while its tokens are drawn."""

    decode: Callable[[Sample], str]
    write: Callable[[str], None]
    written: int = 0  # characters of this turn

    def show(self, sample: Sample) -> None:
        """Writes the sample's new text, but holds back a character whose bytes have not all been drawn."""
        self.flush(self.decode(sample).rstrip("\ufffd"))

    def flush(self, text: str) -> None:
        """Writes what has not yet been written of the turn's text."""
        if len(text) > self.written:
            self.write(text[self.written :])
            self.written = len(text)

    def end_turn(self, text: str, results: list[Message]) -> None:
        """Writes the rest of an agent's turn, and then its tools' results."""
        self.flush(text)
        if results:
            self.write("".join(f"\n[{result.name}] {result.content}" for result in results) + "\n")
        self.written = 0
