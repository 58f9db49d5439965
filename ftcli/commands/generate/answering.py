"""This module gets a model's answers, or a reward model's scores, for prompts or in a conversation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ftcli.commands.generate.prompts import EncodedPrompt, PromptEncoder
from ftcli.commands.model_source import Model
from ftcli.commands.served import ServedAnswer, ServedModel
from ftcli.data.encode.prompts import conversation_of
from ftcli.data.encode.tokens import MARK
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Message, Part, PromptRow, Row
from ftcli.errors import InputError
from ftcli.generation.agent import Agent, Dialogue, ToolAgent
from ftcli.generation.local import LocalGenerator
from ftcli.generation.rollout import EVALUATION, Rollout, RolloutRequest, Rollouts
from ftcli.generation.turns import TurnReader
from ftcli.generation.types import ChatCache, Episode, Prompt, Sample, SamplingParams
from ftcli.metrics.choices import Choices
from ftcli.metrics.questions import Response
from ftcli.metrics.task import in_parts, rows_at_once
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe.sampling import Sampling
from ftcli.results import Answer
from ftcli.rewards.toolbox import Session

AGENT_FAILED = "the agent failed"  # opens an answer's error
_ROUNDS_OF_REQUESTS = 32  # in a part. A part waits for its slowest request, so it should be long


@dataclass
class Answerer:
    """This answers prompts with a model or a server, and keeps the conversation. It loads weights on first use."""

    model: Model
    encoder: PromptEncoder
    sampling: Sampling
    seed: int
    observer: Observer
    choices: Choices | None = None
    agent: Agent | None = None
    server: ServedModel | None = None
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

    def samples_at_once(self, prompts: Sequence[EncodedPrompt]) -> int:
        """Makes the model ready for these prompts, and returns how many answers to ask of it at a time."""
        if self.server:
            return _ROUNDS_OF_REQUESTS * self.server.endpoint.at_once
        return rows_at_once(self.load([prompt.example for prompt in prompts if prompt.example]).runner)

    def each(
        self, prompts: Sequence[str | None], values: Mapping[str, str], answer: str | None, images: Sequence[str] = ()
    ) -> list[Answer]:
        """Returns an answer to each typed prompt. They are separate conversations, which are answered together."""
        encoded = [self.encoder.checked(self._typed(prompt, values, answer, images)) for prompt in prompts]
        results = []
        for rows in in_parts(len(encoded), "Answering", self.observer, self.samples_at_once(encoded)):
            results += self.answers(encoded, rows, EVALUATION)
        for result in results:
            _require_answered(result)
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
        encoded = self.encoder.checked(row)
        assert encoded.example is not None
        if isinstance(self.agent, ToolAgent):
            result = self._say_to_agent(self.agent, encoded.example, stream)
        else:
            self.samples_at_once([encoded])
            (result,) = self.answers([encoded], [0], self._turns, stream)
            _require_answered(result)
            if messages:
                self.history = [*messages, _as_message(result)]
        self._turns += 1
        if result.get("stopped") is False and not stream:
            self.observer.warn("The answer was cut off; raise --max-new-tokens for a longer one")
        return result

    def answers(
        self,
        prompts: Sequence[EncodedPrompt],
        rows: Sequence[int],
        turn: int,
        write: Callable[[str], None] | None = None,
    ) -> list[Answer]:
        """Returns an answer to each of the prompts at `rows`, or a reward model's scores."""
        if not self.model.stored.scores:
            return [answer for answer, _ in self.sample(prompts, rows, turn, 1, write)]
        examples = _numbered(prompts, rows)
        totals = iter(self.load().runner.totals(examples).tolist())
        return [_scored([next(totals) for _ in example.sequences]) for example in examples]

    def sample(
        self,
        prompts: Sequence[EncodedPrompt],
        rows: Sequence[int],
        turn: int,
        samples: int,
        write: Callable[[str], None] | None = None,
    ) -> list[tuple[Answer, Response | None]]:
        """Returns `samples` answers to each of the prompts at `rows`. The rows and `turn` go into their seeds.

        An answer that a server refused, or in which the user's agent failed, has an error and no Response.
        """
        examples = _numbered(prompts, rows)
        if not examples:
            return []
        if self.server:
            chats = [chat for row in rows for chat in [prompts[row].chat] * samples if chat]
            repeated = [example for example in examples for _ in range(samples)]
            served = list(self.server.answer(repeated, chats, self.sampling))
            if write and served[0].response:
                write(served[0].response.text)
            return [(_from_server(answer), answer.response) for answer in served]
        generator = self.load()
        if self.choices:
            responses = self.choices.choose(generator.runner, examples)
        else:
            rollouts, stream = self._rollouts(examples[0], write)
            responses = list(map(Response.of, rollouts.generate(generator, RolloutRequest(examples, turn, samples))))
            if stream:
                stream.flush(responses[0].text)
        return [(_generated(response), None if response.fault else response) for response in responses]

    def _rollouts(self, prompt: Example, write: Callable[[str], None] | None) -> tuple[Rollouts, "_Stream | None"]:
        """Returns what generates the answers, and with `write`, the stream that is shown the prompt's new tokens."""
        config = self.model.base.text_config
        merger = self.model.merger
        params = SamplingParams(self.sampling, self.model.stop_ids, config.vocab_size, chat_cache=self._chat_cache)
        rollouts = Rollouts(params, context_length(config), self.seed, TurnReader.of(merger), self.agent)
        if not write:
            return rollouts, None
        stream = _Stream(partial(rollouts.reader.text, prompt.sequences[0].ids), write)
        return replace(rollouts, params=params._replace(on_token=stream.show)), stream

    def _say_to_agent(self, agent: ToolAgent, example: Example, write: Callable[[str], None] | None) -> Answer:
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
            yield from dialogue.play(first)
            return dialogue

        wait = self.load().submit([[episode()]], rollouts.params._replace(multi_turn=True))
        (dialogue,) = wait()
        agent.record([dialogue.transcript])
        self.history = list(dialogue.chat.messages)
        return _generated(Response.of(Rollout.of(example, dialogue.turns, dialogue.transcript)))


def _numbered(prompts: Sequence[EncodedPrompt], rows: Sequence[int]) -> list[Example]:
    """Returns the examples of the prompts at these indices, each with its index as its `row`."""
    examples = ((row, prompts[row].example) for row in rows)
    return [replace(example, row=row) for row, example in examples if example]


def _require_answered(answer: Answer) -> None:
    if "error" in answer:
        fix = "Correct the agent" if answer["error"].startswith(AGENT_FAILED) else "Reword it, or ask another model"
        raise InputError(f"The prompt got no answer: {answer['error']}.\n  {fix}.")


def _from_server(served: ServedAnswer) -> Answer:
    completion = served.completion
    if served.response is None:
        return {"error": f"the server gave none: {completion.refusal}"}
    answer = _generated(served.response)
    answer["generated_tokens"] = {"prompt": completion.prompt_tokens or 0, "answer": completion.answer_tokens or 0}
    return answer


def _generated(response: Response) -> Answer:
    if response.fault:
        return {"error": f"{AGENT_FAILED}. {response.fault.rstrip('.')}"}
    answer: Answer = {"generated": response.text, "stopped": response.stopped}
    if response.transcript:
        answer["generated_messages"] = response.transcript.messages
    if response.probabilities:
        answer["generated_probability"] = max(response.probabilities.values())
        answer["generated_probabilities"] = response.probabilities
    reply = response.reply
    if reply.answer != response.text or reply.reasoning:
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
