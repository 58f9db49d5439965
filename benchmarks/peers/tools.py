"""The tools, and running one on a job in a new process. Each result is kept, so that a benchmark can be resumed."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.job import Job, Result


class Tool(NamedTuple):
    module: str
    trainers: tuple[str, ...] = ()  # those that it is run for; none is all
    has_own_environment: bool = False


TOOLS = {
    "ftcli": Tool("with_ftcli"),
    "trl": Tool("with_trl"),
    "trl-scored": Tool("with_trl", ("sft", "dpo", "grpo")),  # its head on scored positions only, as it is on a GPU
    "trl-agent": Tool("with_trl_agent", ("agent",)),  # see agent.py
    "trl-images": Tool("with_trl_images", ("images",)),  # see images.py
    **{name: Tool("with_others", ("sft", "dpo"), True) for name in ("axolotl", "llamafactory", "swift")},
}
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "WANDB_MODE": "disabled",
}


def can_run(job: Job) -> bool:
    """Whether the job's tool is compared on it."""
    tool = TOOLS[job.tool]
    return job.trainer in (tool.trainers or [job.trainer]) and (job.adapter or not tool.has_own_environment)


def run(job: Job, environments: Path | None) -> Result:
    """`environments` has a virtual environment for each tool that needs one, under the tool's name."""
    tool = TOOLS[job.tool]
    python = environments / job.tool / "bin/python" if environments and tool.has_own_environment else sys.executable
    words = [python, "-m", f"{__package__}.{tool.module}", json.dumps(asdict(replace(job, launched=time.time())))]
    with tempfile.TemporaryDirectory() as cache:  # so that ftcli tokenises each time
        settings = NO_TELEMETRY | {"FTCLI_CACHE": cache, "TRL_EXPERIMENTAL_SILENCE": "1"}
        if tool.has_own_environment:  # the model has been fetched, and Axolotl would ask the Hub who the user is
            settings["HF_HUB_OFFLINE"] = "1"
        done = subprocess.run(words, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job.tool} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    return Result(**json.loads(Path(job.folder, "result.json").read_bytes()))


class Results:
    """Those that are in a file already, by what was run and in which round."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = map(json.loads, path.read_bytes().splitlines()) if path.exists() else ()
        self._known = {line["key"]: Result(**line["result"]) for line in lines}

    def of(self, job: Job, number: int, measure: Callable[[Job], Result]) -> Result:
        """The stored result, or else a new one, which is stored at once."""
        settings = [job.steps, job.precision] + [job.micro_batch, job.checkpointing] * (job.tool != "ftcli")
        key = " ".join(map(str, [Path(job.folder).name, job.tool, Path(job.model).name, *settings, number]))
        if key not in self._known:
            self._known[key] = measure(job)
            print(key, self._known[key], file=sys.stderr, flush=True)
            with self.path.open("a") as file:
                print(json.dumps({"key": key, "result": asdict(self._known[key])}), file=file)
        return self._known[key]
