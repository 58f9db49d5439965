"""Records tiny training runs, and compares later code with them. It shows that a refactoring changes no result.

    python tests/golden.py record FOLDER
    python tests/golden.py compare FOLDER [CASE ...]

A case on one process must give the same metrics, samples and weights to the bit. A case on two ranks, whose name ends
in `@engine`, must agree to 1e-5. So must the agent, whose turns are batched by when its tools answer. The bits depend
on the CPU and the libraries, so no recording is kept in the project.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "engines"))

import conftest  # noqa: I001  (it sets the environment before torch is imported)
import agents
import rank_worker
import torch
import yaml
from test_engines import ADAMW, ALL, GRPO, LONG_PROMPTS, LORA, MUON_CLIP, SGD, TIMES, TRAINERS, Runs, assert_close

from ftcli.engines.launch import launch
from ftcli.engines.ranks import Ranks

ALL |= {
    "grpo": ("untied", [*SGD, *GRPO, "trainer.sampling={max_new_tokens: 6, top_k: 50, temperature: 0.8}"], []),
    "carried-prefix": ("untied", [*SGD, f"data.system={'xq' * 40}", "trainer.micro_batch_tokens=130"], []),
    "carried-experts": ("experts", [*SGD, f"data.system={'xq' * 40}", "trainer.micro_batch_tokens=130"], []),
    "carried-clip": ("untied", [*MUON_CLIP, *LONG_PROMPTS], []),
    "streamed-gkd": ("untied", [*SGD, *TRAINERS["gkd"], "data.train={path: FOLDER/rows.jsonl, streaming: true}"], []),
    "dropout": ("tied", [*ADAMW, *LORA, "adapter.dropout=0.2"], []),
}
ALONE = [
    *("sft-full-untied", "sft-lora-tied", "dropout", "bf16-lora", "offloaded", "fallback", "pairs-apart"),
    *("dpo-full", "dpo-lora", "named-reference", "kto-full", "reward-full", "gkd-full", "teacher-samples"),
    *("grpo", "chord-full", "chord-lora", "grpo-generate", "agent", "task-metrics", "choices"),
    *("images-qwen3_vl", "images-gemma3", "images-frozen", "images-dpo", "images-grpo"),
    *("hybrid", "hybrid-grpo", "experts", "sinks", "expert-lora", "muon_clip"),
    *("carried-prefix", "carried-experts", "carried-clip", "streamed", "streamed-gkd"),
]
ON_RANKS = [
    *("sft-lora-tied@ddp", "sft-full-untied@fsdp", "sft-full-untied@zero3", "chord-full@fsdp", "gkd-full@zero3"),
    *("images-qwen3_vl@zero3", "images-grpo@fsdp", "hybrid@fsdp", "sinks@zero3", "streamed@fsdp", "team@ddp-team"),
]


def train_agent(runs):
    (folder := runs.folder / "agent").mkdir()
    project = conftest.Project(folder, "unused")
    agents.set_up(project, "Talker")
    project.recipe["trainer"]["max_steps"] = 2
    project.recipe["output_dir"] = str(runs.folder / "runs" / "agent" / "alone")
    project.path.write_text(yaml.safe_dump(project.recipe))
    rank_worker.run_case(Ranks(torch.device("cpu")), project.path, [])


def result(runs, name, output):
    """The metrics without times, the samples, and the saved weights."""
    folder = runs.folder / "runs" / name / output
    metrics, samples = (
        [json.loads(line) for line in path.read_text().replace(str(runs.folder), "").splitlines()]
        if path.exists()
        else []
        for path in (folder / "metrics.jsonl", folder / "samples.jsonl")
    )
    metrics = [{key: value for key, value in line.items() if key not in TIMES} for line in metrics]
    return {"metrics": metrics, "samples": samples, "weights": runs.result(name, output)[1]}


def train(runs, cases):
    """Yields each case's name and result."""
    for name in (case for case in cases if "@" not in case):
        if name == "agent":
            train_agent(runs)
        else:
            runs.alone(name)
        yield name, result(runs, name, "alone")
    if pairs := [case.split("@") for case in cases if "@" in case]:
        listed = runs.folder / "cases.json"
        listed.write_text(json.dumps([runs.case(name, engine, engine) | {"checked": False} for name, engine in pairs]))
        assert launch([sys.executable, rank_worker.__file__, str(listed)], 2, lambda: None) == 0
        for name, engine in pairs:
            yield f"{name}@{engine}", result(runs, name, engine)


def compare(case, found, recorded):
    assert found["samples"] == recorded["samples"], "the samples differ"
    if "@" in case or case == "agent":
        ignored = {"split", "computed_tokens"} if case == "agent" else {"split"}
        found_lines, recorded_lines = (
            [{key: line[key] for key in line.keys() - ignored} for line in run["metrics"]] for run in (found, recorded)
        )
        assert_close((found_lines, found["weights"]), (recorded_lines, recorded["weights"]), 1e-5)
        return
    for line, recorded_line in zip(found["metrics"], recorded["metrics"], strict=True):
        assert line == recorded_line, f"{line}\n  was {recorded_line}"
    assert found["weights"].keys() == recorded["weights"].keys(), "other weights are saved"
    for name, tensor in recorded["weights"].items():
        assert torch.equal(found["weights"][name], tensor), f"{name} differs"


def main(action, folder, *cases):
    failures = 0
    Path(folder).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FTCLI_CACHE"] = f"{scratch}/cache"
        for case, found in train(Runs(Path(scratch)), cases or ALONE + ON_RANKS):
            path = Path(folder, f"{case}.pt")
            if action == "record":
                torch.save(found, path)
                continue
            try:
                compare(case, found, torch.load(path))
                print(f"same       {case}", flush=True)
            except (AssertionError, ValueError) as error:
                failures += 1
                print(f"DIFFERENT  {case}: {error}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
