"""What happened in an agent's rollout, as rewards, metrics and people see it."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ftcli.data.formats.conversation import Message
from ftcli.rewards.toolbox import Attempt, Outcome


class Ending(StrEnum):
    """Why a rollout ended. All but the first count as cut off."""

    FINISHED = "finished"
    LENGTH = "length"
    TURNS = "max_turns"
    LOST = "environment lost"
    REFUSED = "refused by the chat template"


@dataclass
class Transcript:
    """One rollout's messages and counts."""

    prompt: list[dict[str, Any]]  # with what the environment added
    messages: list[dict[str, Any]] = field(default_factory=list)  # what came after it
    turns: int = 0
    calls: int = 0
    failures: int = 0  # calls that were malformed, raised or took too long
    attempts: list[Attempt] = field(default_factory=list)
    ending: Ending = Ending.FINISHED
    outcome: Outcome = field(default_factory=Outcome)

    def counts(self) -> dict[str, float]:
        """By the names of their metrics."""
        return {"turns": self.turns, "tool_calls": self.calls, "tool_failures": self.failures}

    def to_json(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "messages": self.messages, "ending": str(self.ending), **self.counts()}


def as_written(message: Message) -> dict[str, Any]:
    """In the form that chat templates and TRL's reward functions take."""
    calls = [{"type": "function", "function": {"name": one.name, "arguments": one.arguments}} for one in message.calls]
    more = {"name": message.name, "reasoning_content": message.reasoning, "tool_calls": calls}
    return {"role": message.role, "content": message.content} | {key: value for key, value in more.items() if value}


def as_text(messages: list[dict[str, Any]], separator: str = "\n") -> str:
    """For a person, or a judge, to read."""
    return separator.join(f"{message['role']}: {content_with_calls(message)}" for message in messages)


def content_with_calls(message: dict[str, Any]) -> str:
    """A message's text, and then a line for each of its calls."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    written = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return "\n".join(filter(None, [message["content"], *written]))
