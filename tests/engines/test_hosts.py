"""Two hosts with two ranks each, under torchrun. The hosts are network namespaces of the test's own."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import rank_worker
import torch
from conftest import JUDGED, Project
from toys import save_model, tiny_model

from ftcli.engines.ranks import Ranks
from tests.engines.test_engines import ADAMW, SGD, SHALLOW, TRAINERS, assert_close, result_in
from tests.training.test_processes import wait_for

pytestmark = pytest.mark.slow
ENGINES = {
    "fsdp": "{type: fsdp}",
    "hybrid": "{type: fsdp, shard_over: 2}",
    "zero3": "{type: deepspeed}",
    "team": "{type: fsdp, sequence_parallel: 2}",
}
CASES = [(trainer, engine) for trainer in ("sft", "dpo") for engine in ENGINES]
SETTINGS = {
    "sft": ["trainer={batch_size: 5, max_steps: 2, micro_batch_tokens: 45, precision: fp32}", *SGD],
    "cut": ["trainer={batch_size: 5, max_steps: 40, save_every: 1, precision: fp32}", *ADAMW],
}
SETTINGS["dpo"] = SETTINGS["sft"] + TRAINERS["dpo"]
SILENCE = 15


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture(scope="module")
def hosts():
    names = [f"ftcli-{secrets.token_hex(4)}" for _ in range(2)]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        except subprocess.CalledProcessError:
            pytest.skip("cannot make network namespaces")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


class Cluster:
    """Runs every case and then a long one, in the middle of which the link is cut."""

    def __init__(self, folder, hosts):
        self.folder = folder
        project = Project(folder, save_model(tiny_model(**SHALLOW), folder / "base"))
        project.write_rows(JUDGED, "judged.jsonl")
        self.recipe = project.save()
        cases = [self.case(trainer, engine) for trainer, engine in (*CASES, ("cut", "hybrid"))]
        (folder / "cases.json").write_text(json.dumps(cases))
        nodes = [self.start(host, number) for number, host in enumerate(hosts)]
        try:
            checkpoints = folder / "cut-hybrid/checkpoints"
            wait_for(lambda: (checkpoints / "step-3").exists() or any(node.poll() is not None for node in nodes), 600)
            assert [node.poll() for node in nodes] == [None, None], self.said(0) + self.said(1)
            ip("-n", hosts[1], "link", "set", "wire", "down")
            cut_at = time.monotonic()
            self.statuses = [node.wait(240) for node in nodes]
            self.seconds_to_end = time.monotonic() - cut_at
        finally:
            for node in (node for node in nodes if node.poll() is None):
                for process in (*psutil.Process(node.pid).children(recursive=True), node):
                    process.kill()

    def overrides(self, trainer, output, engine="{type: ddp}"):
        settings = [text.replace("FOLDER", str(self.folder)) for text in SETTINGS[trainer]]
        return [*settings, f"engine={engine}", f"output_dir={self.folder / output}"]

    def case(self, trainer, engine):
        overrides = self.overrides(trainer, f"{trainer}-{engine}", ENGINES[engine])
        report = str(self.folder / "report.json")
        return {"recipe": self.recipe, "overrides": overrides, "report": report, "checked": trainer != "sft"}

    def start(self, host, number):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        torchrun += [f"--node-rank={number}", "--master-addr=192.0.2.1", "--master-port=29500"]
        command = ["ip", "netns", "exec", host, *torchrun, rank_worker.__file__, str(self.folder / "cases.json")]
        with (self.folder / f"host-{number}.log").open("w") as log:
            environment = os.environ | {"FTCLI_SILENCE_SECONDS": str(SILENCE), "OMP_NUM_THREADS": "1"}
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def said(self, number):
        return (self.folder / f"host-{number}.log").read_text()

    def alone(self, trainer, output):
        rank_worker.run_case(Ranks(torch.device("cpu")), self.recipe, self.overrides(trainer, output))
        return result_in(self.folder / output)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, hosts):
    return Cluster(tmp_path_factory.mktemp("hosts"), hosts)


@pytest.mark.parametrize(("trainer", "engine"), CASES)
def test_four_ranks_on_two_hosts_equal_one_process(cluster, trainer, engine):
    folder = cluster.folder / f"{trainer}-{engine}"
    assert json.loads((folder / "run.json").read_text())["world_size"] == 4
    assert_close(result_in(folder), cluster.alone(trainer, trainer), 1e-5)


def test_cutting_the_link_ends_both_hosts_with_the_cause_and_loses_nothing_that_was_saved(cluster):
    assert cluster.statuses == [1, 1] and cluster.seconds_to_end < 120  # a collective would wait for two hours
    assert f"nothing was heard from ranks 2, 3 for {SILENCE} seconds" in cluster.said(0)
    assert "nothing was heard from the first machine" in cluster.said(1)
    metrics = cluster.folder / "cut-hybrid/metrics.jsonl"
    saved = metrics.read_text().splitlines()[:3]
    assert_close(cluster.alone("cut", "cut-hybrid"), cluster.alone("cut", "unbroken"), 1e-4)
    assert metrics.read_text().splitlines()[:3] == saved  # with their times, so those steps were not taken again
