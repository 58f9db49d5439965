"""Checkpoints that every rank writes shards of."""

import json
import math
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toys import assert_same_tensors, save_model, tiny_model

from ftcli.engines.ranks import slice_of_elements, slice_of_rows
from ftcli.runs.checkpoints import CheckpointReader, Shard, read_progress, require_complete, save_shards
from tests.training.test_processes import wait_for

# Imports once, then forks two ranks of the real command for each rendezvous folder on stdin.
FORKER = """
import os, sys
import ftcli.commands.train, ftcli.engines.fsdp, transformers.models.llama.modeling_llama
import ftcli.cli.summary, ftcli.commands.report.page
from ftcli.cli.app import main
never_written, _ = os.pipe()
for folder in sys.stdin:
    children = []
    for rank in "01":
        if not (child := os.fork()):
            os.dup2(2, 1)
            os.dup2(never_written, 0)
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", FTCLI_RENDEZVOUS=folder.strip())
            main()
        children.append(child)
    print(*children, flush=True)
    sys.stdin.readline()  # until then their ids stay theirs, even if they have ended
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
"""


@pytest.mark.parametrize("seed", range(10))
def test_any_slice_is_read_back_from_the_shards_of_any_number_of_ranks(tmp_path, seed):
    chance = random.Random(seed)
    shape, ranks = (chance.randint(1, 9), chance.randint(1, 5)), chance.randint(1, 6)
    whole = torch.arange(math.prod(shape)).view(shape)
    cut, pieces = (slice_of_rows, whole.chunk(ranks)) if seed % 2 else (slice_of_elements, whole.flatten().chunk(ranks))
    spans = [cut(shape, rank, ranks) for rank in range(ranks)]
    assert all(span.start == span.stop for span in spans[len(pieces) :])
    for rank, (span, piece) in enumerate(zip(spans, pieces, strict=False), 1):
        assert torch.equal(whole.flatten()[span], piece.flatten())
        metadata = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [span.start]}})}
        save_file({"w": piece.flatten()}, tmp_path / f"shard-{rank}-model-1-of-1.safetensors", metadata)
    state = CheckpointReader(tmp_path)
    for start in range(whole.numel() + 1):
        span = slice(start, chance.randint(start, whole.numel()))
        assert state.read("w", span).tolist() == list(range(span.start, span.stop))


def test_views_of_one_buffer_and_empty_shards_are_written_in_the_stored_format(tmp_path):
    flat = torch.arange(9.0)
    for rank, (a, b) in enumerate([(flat[:2], flat[5:9]), (flat[2:5], flat[9:])]):
        (path,) = save_shards({"a": Shard(a, 2 * rank, 5), "b": Shard(b, 4 * rank, 4)}.items(), tmp_path, rank)
    assert path.name == "shard-00002-model-00001-of-00001.safetensors"
    with safe_open(path, "pt") as file:
        starts = json.loads(file.metadata()["DCP_SHARDING_INFO"])
    assert starts == {"a": {"saved_offsets": [2]}, "b": {"saved_offsets": [4]}}
    reader = CheckpointReader(tmp_path)
    assert (reader.read("a").tolist(), reader.read("b").tolist()) == ([0, 1, 2, 3, 4], [5, 6, 7, 8])


@pytest.mark.parametrize("second", [slice(3, 5), slice(1, 5), slice(2, 4)])
def test_shards_that_do_not_make_up_a_tensor_are_refused(second):
    require_complete([{"w": slice(2, 5)}, {"w": slice(5, 5)}, {"w": slice(0, 2)}], {"w": 5})
    with pytest.raises(ValueError, match="shards of w"):
        require_complete([{"w": slice(0, 2)}, {"w": second}], {"w": 5})


@pytest.mark.slow
def test_twenty_kills_during_background_saves_lose_no_checkpoint(project):
    project.recipe["base_model"] = str(save_model(tiny_model(num_hidden_layers=1), project.folder / "base"))
    project.recipe["trainer"] |= {"max_steps": 70, "save_every": 1}
    project.recipe["optimizer"] = {"epsilon": 1e-4}
    command = [sys.executable, "-c", FORKER, "train", project.save(), "engine.type=fsdp"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    checkpoints, chance, latest, caught = project.output / "checkpoints", random.Random(0), 0, 0

    def staged():
        return set(checkpoints.glob(".step-*"))

    with subprocess.Popen(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes) as forker:
        for attempt in range(20):
            left_over = staged()
            (folder := project.folder / f"meet-{attempt}").mkdir()
            print(folder, file=forker.stdin, flush=True)
            ranks = list(map(int, forker.stdout.readline().split()))
            try:
                wait_for((checkpoints / f"step-{latest + 1}").exists)
                wait_for(lambda: staged() - left_over)  # noqa: B023
                time.sleep(chance.uniform(0, 0.02))
            finally:
                for rank in chance.sample(ranks, 2):
                    os.kill(rank, signal.SIGKILL)
                    time.sleep(chance.uniform(0, 0.01))
                print(file=forker.stdin, flush=True)
                forker.stdout.readline()
            caught += bool(staged())
            steps = [read_progress(path).step for path in checkpoints.glob("step-*")]  # which checks every byte
            assert max(steps) > latest
            latest = max(steps)
    assert caught >= 10 and latest < 70
    assert f"Resuming after step {latest}," in project.run("train").stderr
    project.run("train", "output_dir=unbroken")
    assert_same_tensors(*(load_file(project.folder / name / "model/model.safetensors") for name in ("run", "unbroken")))
