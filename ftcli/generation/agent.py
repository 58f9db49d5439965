"""This module runs a rollout with tools: the model speaks, its tools or the environment answer, and it speaks again.

Token in, token out. A sampled turn's ids stay as they were drawn, and what the template puts between turns is added as
tokens of its own, which are not scored. Where the template rewrites history, the next turn starts a new sequence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ftcli.data.encode.merging import Merger
from ftcli.data.encode.next_turn import next_turn
from ftcli.data.encode.prompts import conversation_of
from ftcli.data.encode.replies.argument_types import with_types
from ftcli.data.encode.tokens import MARK, UnfitError
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Call, Conversation, Message, Part, made_up_call_id
from ftcli.errors import RunError
from ftcli.generation.turns import Turn, TurnReader
from ftcli.generation.types import Episode, Ids, Prompt, SamplingParams, Seed
from ftcli.rewards.tool_health import ToolHealth
from ftcli.rewards.toolbox import Description, Outcome, Result, Session, Toolbox, seed_of
from ftcli.rewards.transcript import Ending, Transcript, as_written
from ftcli.rewards.user_code import shortened

_MALFORMED = "malformed_call"  # stands for such a call where the template writes the history
_UNREADABLE = Result.error("The call cannot be read. Check its form, and try again.")
_KEPT_CHARACTERS = 1000  # of a result or a reply that is too long for the rollout


class Played(NamedTuple):
    """This is what a rollout has left: the model's turns, and the record for rewards and people."""

    turns: list[Turn]
    transcript: Transcript


class Agent(Protocol):
    """An agent plays rollouts of several turns. ToolAgent is ftcli's, and ProgramAgent runs the user's."""

    @property
    def description(self) -> Description: ...

    def play(self, opening: Example, first: Prompt, task_seed: Seed, params: SamplingParams) -> Episode[Played]:
        """Runs one rollout of a row as an episode. `first` has its seed, and `task_seed` is that of its whole group."""

    def record(self, transcripts: Sequence[Transcript]) -> None:
        """Takes note of a batch's failures. It may warn, or raise on every rank."""

    def require_fit_to_train(self) -> None:
        """Raises on every rank if the failures so far mean that training should stop."""


@dataclass(frozen=True)
class ToolAgent:
    """This agent holds the recipe's tools and environment, which all its rollouts share."""

    merger: Merger
    toolbox: Toolbox
    description: Description
    takes_snapshots: bool  # for reward functions
    health: ToolHealth

    def play(self, opening: Example, first: Prompt, task_seed: Seed, params: SamplingParams) -> Episode[Played]:
        """Runs one rollout as an episode, from the environment's reset to its verdict.

        `opening` has the row's conversation. `first` has the rollout's seed, and the most tokens that it may add.
        """
        session = Session(self.toolbox, opening.source)
        chat = yield from self.begin(session, opening, task_seed)
        dialogue = Dialogue(self, session, chat, self.description.answers_as_user)
        yield from dialogue.play(first)
        dialogue.transcript.outcome = yield from self.finish(session)
        return Played(dialogue.turns, dialogue.transcript)

    def record(self, transcripts: Sequence[Transcript]) -> None:
        self.health.record(attempt for transcript in transcripts for attempt in transcript.attempts)

    def require_fit_to_train(self) -> None:
        self.health.require_working_tools()

    def begin(self, session: Session, opening: Example, task_seed: Seed) -> Episode[Conversation]:
        """Resets any environment from the row. Returns the row's conversation, with any observation at its end."""
        chat = conversation_of(opening)
        if not self.toolbox.options.environment:
            return chat
        assert opening.record is not None
        observation = yield session.reset(opening.record.columns, seed_of(task_seed))
        *earlier, last = chat.messages
        return chat._replace(messages=(*earlier, last._replace(parts=(*last.parts, _part(observation or "")))))

    def first_prompt(self, chat: Conversation) -> Ids:
        """Returns the tokens of a rollout's first prompt. Raises if they would leave no room to answer."""
        merger = self.merger
        where = f"{chat.source}, with the tools and what the environment adds,"
        try:
            ids = merger.prompt_for(chat, chat.messages)
        except UnfitError as error:
            raise RunError(f"{where} cannot be used: {error.args[0]}.\n  {error.args[1]}") from error
        if merger.cap and len(ids) >= merger.cap:
            fix = "Shorten it, or raise preprocessing.global_max_sequence_length."
            raise RunError(f"{where} fills the length limit of {merger.cap:,} tokens.\n  {fix}")
        return np.array(ids, np.int32)

    def finish(self, session: Session) -> Episode[Outcome]:
        """Ends the session, and returns the environment's reward and snapshot, if there is an environment."""
        if not session.is_open:
            return Outcome()
        is_asked = bool(self.toolbox.options.environment) and not session.is_lost
        has_reward = is_asked and bool(self.description.reward_name)
        outcome: Outcome = yield session.finish(has_reward, is_asked and self.takes_snapshots)
        return outcome


@dataclass
class Dialogue:
    """A dialogue is a conversation that goes on until nothing answers the model any more, or a limit is reached."""

    agent: ToolAgent
    session: Session
    chat: Conversation  # so far, as the template is given it
    answers_as_user: bool
    on_answers: Callable[[list[Message]], None] = lambda answers: None  # is shown what answers each turn
    turns: list[Turn] = field(default_factory=list)
    transcript: Transcript = field(init=False)

    def __post_init__(self) -> None:
        self.transcript = Transcript(list(map(as_written, self.chat.messages)))

    def play(self, first: Prompt) -> Episode[None]:
        """Runs the turns as an episode, and fills in `turns` and `transcript`. They share `first`'s max_tokens."""
        reader = TurnReader.of(self.agent.merger)
        prompt: Ids | None = self.agent.first_prompt(self.chat)
        assert prompt is not None
        limit = min(len(prompt) + first.max_tokens, self.agent.merger.cap or 2**31)  # of any prompt with its sample
        # A tool's process sends no more characters than these tokens could spell, so a huge result is not tokenised.
        self.session.max_characters = limit * self.agent.merger.tokens.longest_token
        while prompt is not None:
            sampled = sum(len(turn.sample.ids) for turn in self.turns)
            max_tokens = min(limit - len(prompt), first.max_tokens - sampled)
            if max_tokens <= 0:
                self.transcript.ending = Ending.LENGTH
                return
            seed = first.seeds[0]
            if self.turns:
                seed = (*seed, len(self.turns))
            sample = yield Prompt(prompt, [seed], max_tokens)
            self._speak(reader.read(prompt, sample))
            answers = []
            if sample.stopped:
                answers = yield from self._answers(seed)
            prompt = self._next_prompt(answers)
            if prompt is None or len(prompt) >= limit:  # the model will not see these answers
                answers = [self._for_the_record(answer, first.max_tokens) for answer in answers]
            self.on_answers(answers)
            self.transcript.messages += map(as_written, answers)
            self.chat = self.chat._replace(messages=(*self.chat.messages, *answers))

    @property
    def _schemas(self) -> list[dict[str, Any]]:
        return self.chat.tools or self.agent.description.schemas

    def _speak(self, turn: Turn) -> None:
        """Adds the model's turn to the conversation. A turn that was cut off calls nothing."""
        reply = turn.reply
        as_text = Message("assistant", (_part(reply.output or ""),), 1.0, reply.reasoning.replace(MARK, ""))
        message = as_text
        if turn.sample.stopped and self._schemas and reply.call_text:
            made = with_types(reply.calls, self._schemas) or [(_MALFORMED, {})]
            calls = tuple(Call(made_up_call_id(self.transcript.calls + i), *call) for i, call in enumerate(made))
            message = as_text._replace(parts=(_part(reply.answer or ""),), calls=calls)
        self.chat = self.chat._replace(messages=(*self.chat.messages, message))
        self.turns.append(turn)
        self.transcript.messages.append(as_written(as_text if reply.is_malformed else message))
        self.transcript.turns += 1

    def _answers(self, seed: Seed) -> Episode[list[Message]]:
        """Returns the results of the model's calls, or else any reply of the user's."""
        message = self.chat.messages[-1]
        calls = message.calls
        if not calls:
            reply = None
            if self.answers_as_user:
                reply = yield self.session.reply(message.content)
            if reply is None:
                return []
            return [Message("user", (_part(reply),))]
        known = [schema["function"]["name"] for schema in self._schemas]
        results = [_UNREADABLE]
        if not self.turns[-1].reply.is_malformed:
            results = yield self.session.call([(call.name, call.arguments) for call in calls], known, seed)
        self.transcript.attempts += [result.attempt for result in results if result.attempt]
        self.transcript.calls += len(results)
        self.transcript.failures += sum(result.has_failed for result in results)
        answered = zip(calls, results, strict=True)
        return [Message("tool", (_part(result.text),), name=call.name, call_id=call.id) for call, result in answered]

    def _was_cut(self, answer: Message) -> bool:
        """Returns whether the tool's process cut this text, because it cannot fit in the rollout's tokens."""
        return len(answer.content) > self.session.max_characters

    def _for_the_record(self, answer: Message, max_tokens: int) -> Message:
        """Keeps only the start of an answer that has more tokens than the whole rollout may add."""
        if len(answer.content) <= _KEPT_CHARACTERS:
            return answer
        if not self._was_cut(answer) and len(self.agent.merger.tokens.encode(answer.content)) <= max_tokens:
            return answer
        return answer._replace(parts=(Part(shortened(answer.content, _KEPT_CHARACTERS)),))

    def _next_prompt(self, answers: list[Message]) -> Ids | None:
        """Returns the next turn's prompt. If the rollout ends here, it returns None and notes why in the transcript."""
        prompt, sample, _, _ = self.turns[-1]
        if not answers:
            self.transcript.ending = Ending.FINISHED if sample.stopped else Ending.LENGTH
        elif self.session.is_lost:
            self.transcript.ending = Ending.LOST
        elif len(self.turns) == self.agent.toolbox.options.max_turns:
            self.transcript.ending = Ending.TURNS
        elif any(map(self._was_cut, answers)):
            self.transcript.ending = Ending.LENGTH
        else:
            try:
                ids, continues = next_turn(self.agent.merger, self.chat, answers, sample.ids[-1])
                if continues:
                    ids = [*prompt, *sample.ids, *ids]
                return np.array(ids, np.int32)
            except UnfitError:  # such as several calls, where the template takes one
                self.transcript.ending = Ending.REFUSED
        return None


def _part(text: str) -> Part:
    """Returns the text as part of a message, without the character that ftcli reserves as a mark."""
    return Part(text.replace(MARK, ""))
