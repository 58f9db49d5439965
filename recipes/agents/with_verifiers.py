# /// script
# requires-python = ">=3.11"
# dependencies = ["verifiers==0.4.0"]
# ///
"""Plays one rollout of a verifiers task against ftcli's endpoint. `uv run` gives it an environment of its own.

To train on another task, import its classes in place of these two, and build it from the row in `main`.
"""

import asyncio
import json
import sys
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.harnesses.null import NullHarnessConfig


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def is_right(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply.replace(".", " ").split())

    @vf.reward(weight=0.1)
    async def is_brief(self, trace: vf.Trace) -> float:
        return 1 / (1 + len(trace.last_reply) / 20)


async def main(given: dict[str, Any]) -> float:
    """Returns the reward of a rollout. `given` is what ftcli writes to stdin."""
    config = vf.AgentConfig(
        model=given["model"],
        client=vf.EvalClientConfig(base_url=given["base_url"], api_key_var="OPENAI_API_KEY"),
        harness=NullHarnessConfig(id="null"),
        runtime=vf.SubprocessConfig(),  # the default is a remote sandbox, which would be given a tunnel to the endpoint
    )
    task = SumTask(SumData(prompt=given["messages"][-1]["content"], answer=given["row"]["answer"].split()[-1]))
    trace = await vf.make_agent(config).run(task)
    if not trace.ok:
        sys.exit(trace.errors[-1].message)
    return float(trace.reward)


if __name__ == "__main__":
    print(asyncio.run(main(json.load(sys.stdin))))
