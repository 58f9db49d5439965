# /// script
# requires-python = ">=3.11"
# dependencies = ["openenv==0.10.0", "openai"]
# ///
"""Plays one rollout of an OpenEnv environment against ftcli's endpoint. Its argument is the environment's URL.

It suits any environment whose actions and observations have a `text`.
"""

import json
import sys
from typing import Any

from openai import OpenAI
from openenv.core.generic_client import GenericEnvClient


def main(url: str, given: dict[str, Any]) -> float:
    """Returns the sum of an episode's rewards. `given` is what ftcli writes to stdin."""
    client = OpenAI()
    messages: list[Any] = []
    total = 0.0
    with GenericEnvClient(base_url=url).sync() as environment:
        result = environment.reset(seed=given["seed"])  # a group's rollouts have one seed, and so one task
        while not result.done:
            messages.append({"role": "user", "content": result.observation["text"]})
            answer = client.chat.completions.create(model=given["model"], messages=messages).choices[0].message
            messages.append(answer)
            result = environment.step({"text": answer.content})
            total += result.reward or 0
    return total


if __name__ == "__main__":
    print(main(sys.argv[1], json.load(sys.stdin)))
