"""A step of grpo on recipes/agents, with ftcli and with TRL: the same environment, reward, template and start.

    python -m benchmarks.peers.agent START

START is an adapter that already calls the tool at times, such as the model of that recipe's run on CHORD alone.
"""

import argparse
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.peers.__main__ import compared, show
from benchmarks.peers.job import GROUP, LEARNING_RATE, RECORDS, Job
from benchmarks.peers.tools import NO_TELEMETRY, run

TASK = Path(__file__).parents[2] / "recipes/agents"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, SAMPLE_TOKENS = 3, 80


def write_recipe(job: Job) -> None:
    trainer = {"type": "grpo", "environment": f"{TASK}/depot.py:Depot", "rewards": [f"{TASK}/depot.py:success"]}
    sizes = {"batch_size": RECORDS, "group_size": GROUP, "max_steps": job.steps, "max_turns": TURNS}
    recipe = {
        "base_model": job.model,
        "adapter": {"path": job.start},
        "data": {"train": f"{TASK}/parcels.jsonl", "shuffle": False},
        "trainer": trainer | sizes | {"precision": job.precision, "sampling": {"max_new_tokens": SAMPLE_TOKENS}},
        "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "constant", "warmup": 0},
        "engine": {"processes": 1},
        "output_dir": "run",
    }
    Path(job.folder, "recipe.yaml").write_text(json.dumps(recipe))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=Path)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    asked = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as folder:
        start = str(asked.start.absolute())
        ours = Job(
            "grpo", folder, MODEL, "", start, asked.steps, asked.precision, True, asked.trl_micro_batch, tool="ftcli"
        )
        theirs = replace(ours, tool="trl-agent")
        write_recipe(ours)
        pairs = [(run(ours, None), run(theirs, None)) for _ in range(asked.pairs)]
    show(["Peer", "Seconds", "Ratio", "Range", "Memory, GB", "First step, s", "Tokens"])
    show(compared(theirs, pairs)[:-1])


if __name__ == "__main__":
    main()
