"""Tries an agent in the dry run, without a model: each rollout gives the row's answer at once."""

from dataclasses import dataclass
from typing import Any

from ftcli.data.cache.splits import Split
from ftcli.errors import InputError, RunError
from ftcli.generation.agent import ToolAgent
from ftcli.generation.episodes import Episodes
from ftcli.generation.types import Episode
from ftcli.rewards.toolbox import Session
from ftcli.rewards.transcript import Transcript, as_written
from ftcli.rewards.trial import trial_answer


@dataclass(frozen=True)
class AgentTrial:
    """Calls an environment's reset, reply and reward. It never calls a tool, since that may have effects elsewhere."""

    agent: ToolAgent
    train: Split

    def environment(self) -> dict[str, Any] | None:
        """Returns what the environment observes, replies and rewards on the first row, or None if there is none."""
        name = self.agent.toolbox.options.environment
        if not name:
            return None
        prompt = self.train[0]
        assert prompt.record is not None
        transcript = self.transcript(0, trial_answer(prompt))
        return {
            "name": name.rpartition(":")[2],
            "source": prompt.source,
            "observation": transcript.prompt[-1]["content"][len(prompt.record.messages[-1]["content"]) :],
            "reply": next((message["content"] for message in transcript.messages[1:]), None),
            "reward": transcript.outcome.reward,
        }

    def transcript(self, row: int, answer: str) -> Transcript:
        """Returns the transcript of a rollout of this row in which the model gives `answer` in its first turn."""
        episodes = Episodes([[self._episode(row, answer)]])
        try:
            while episodes:
                episodes.poll(None)
        except RunError as error:
            raise InputError(str(error)) from error
        return episodes.results[0]

    def _episode(self, row: int, answer: str) -> Episode[Transcript]:
        agent = self.agent
        example = self.train[row]
        session = Session(agent.toolbox, example.source)
        chat = yield from agent.begin(session, example, (row,))
        agent.first_prompt(chat)
        transcript = Transcript(list(map(as_written, chat.messages)), [{"role": "assistant", "content": answer}], 1)
        if agent.description.answers_as_user:
            reply = yield session.reply(answer)
            if reply is not None:
                transcript.messages.append({"role": "user", "content": reply})
        transcript.outcome = yield from agent.finish(session)
        return transcript


def transcript_without_agent(train: Split, row: int, answer: str) -> Transcript:
    """Returns a rollout of one turn, in place of the user's own agent's. That is not run, since it calls its tools."""
    record = train[row].record
    assert record is not None
    return Transcript(record.messages, [{"role": "assistant", "content": answer}], 1)
