"""Times grpo's steps on an agent whose tools sleep for 0.1 to 2 seconds, against the same steps without the sleeps.

    python -m benchmarks.slow_tools

The agent calls SmolLM2-135M-Instruct five times through the endpoint, with a tool between each two calls. A step's
`compute` is its time without the sleeps. Its `slowest` is the most that one of its rollouts sleeps in all.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import yaml

STEPS = 6
SHAPES = {"8 rollouts": 2, "32 rollouts": 8}  # prompts a step, with four rollouts of each
AGENT = """
import json, os, random, time
from openai import OpenAI

client = OpenAI()


def rollout(messages, row):
    slept = 0
    for turn in range(5):
        answer = client.chat.completions.create(model="policy", messages=messages).choices[0].message
        if turn < 4:
            seconds = random.Random(f"{messages}{answer.content}").uniform(0.1, 2) * int(os.environ["SLEEPS"])
            time.sleep(seconds)
            slept += seconds
            messages = [*messages, answer, {"role": "user", "content": "And then?"}]
    with open(os.environ["SLEEP_LOG"], "a") as log:
        print(json.dumps([row["number"], slept]), file=log)
    return len(answer.content) + random.Random(str(messages)).random()
"""


def timed(folder: Path, prompts: int, sleeps: bool, ahead: int) -> tuple[float, float]:
    """Returns the mean seconds of a step, and the mean of the most that a rollout of each step sleeps."""
    log = folder / "sleeps.jsonl"
    log.write_text("")
    overrides = [f"trainer.batch_size={prompts}", f"trainer.sampling.ahead={ahead}"]
    command = ["env", f"SLEEPS={int(sleeps)}", f"SLEEP_LOG={log}", sys.executable, "-m", "ftcli", "train"]
    subprocess.run([*command, folder / "recipe.yaml", "--overwrite", *overrides], check=True, capture_output=True)
    seconds = [json.loads(line)["seconds"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    slowest = defaultdict[int, float](float)
    for number, slept in map(json.loads, log.read_text().splitlines()):
        slowest[number // prompts] = max(slowest[number // prompts], slept)
    return fmean(seconds), fmean(slowest.values())


def main() -> None:
    """Prints a row of a table for each size of step, with and without sampling ahead."""
    recipe = {
        "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "adapter": {"r": 16},
        "data": {"train": "rows.jsonl", "shuffle": False},
        "trainer": {"type": "grpo", "agent": "agent.py:rollout", "group_size": 4, "max_steps": STEPS}
        | {"sampling": {"max_new_tokens": 8}},
        "output_dir": "run",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        (folder / "agent.py").write_text(AGENT)
        rows = ({"prompt": f"Tell a story about {number} ducks.", "number": number} for number in range(100))
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for shape, prompts in SHAPES.items():
            compute, _ = timed(folder, prompts, sleeps=False, ahead=0)
            for ahead in (0, 2):
                step, slowest = timed(folder, prompts, sleeps=True, ahead=ahead)
                ratio = step / max(compute, slowest)
                print(f"| {shape} | {ahead} | {compute:.1f} | {slowest:.1f} | {step:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
