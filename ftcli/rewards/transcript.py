"""Records what happened in an agent's rollout, for rewards, metrics and people to read."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ftcli.data.formats.conversation import Message
from ftcli.rewards.toolbox import Attempt, Outcome


class Ending(StrEnum):
    """Says why a rollout ended. All but FINISHED and FAILED count as cut off."""

    FINISHED = "finished"
    LENGTH = "length"
    TURNS = "max_turns"
    LOST = "environment lost"
    REFUSED = "refused by the chat template"
    FAILED = "agent failed"


@dataclass
class Transcript:
    """Holds one rollout's messages, its counts of turns and calls, and how it ended."""

    prompt: list[dict[str, Any]]  # with what the environment added
    messages: list[dict[str, Any]] = field(default_factory=list)  # what came after it
    turns: int = 0
    calls: int = 0
    failures: int = 0  # calls that were malformed, raised or took too long
    attempts: list[Attempt] = field(default_factory=list)
    ending: Ending = Ending.FINISHED
    outcome: Outcome = field(default_factory=Outcome)
    fault: str = ""  # why the user's own agent failed, if it did

    def counts(self) -> dict[str, float]:
        """Returns the numbers of turns, tool calls and failed calls, by the names of their metrics."""
        return {"turns": self.turns, "tool_calls": self.calls, "tool_failures": self.failures}

    def to_json(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "messages": self.messages, "ending": str(self.ending), **self.counts()}


@dataclass
class ProgramTranscript(Transcript):
    """Holds a rollout of the user's own agent. Its prompt and messages are the conversation of its last call."""

    branches: list[list[dict[str, Any]]] = field(default_factory=list)  # each of its other conversations, whole

    def counts(self) -> dict[str, float]:
        return super().counts() | {"failed_rollouts": float(self.ending == Ending.FAILED)}

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"branches": self.branches, "fault": self.fault or None}


def as_written(message: Message) -> dict[str, Any]:
    """Returns a message as a dict, in the form that chat templates and TRL's reward functions take."""
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in message.calls
    ]
    optional = {"name": message.name, "reasoning_content": message.reasoning, "tool_calls": calls}
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def as_text(messages: list[dict[str, Any]], separator: str = "\n") -> str:
    """Returns a conversation as plain text, each message as `role: content`, for a person or a judge to read."""
    return separator.join(f"{message['role']}: {content_with_calls(message)}" for message in messages)


def content_with_calls(message: dict[str, Any]) -> str:
    """Returns a message's text, followed by a line `name(arguments)` for each of its tool calls."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    written = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return "\n".join(filter(None, [message["content"], *written]))
