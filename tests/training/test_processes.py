"""Real processes: signals, kills, and the launcher."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from conftest import untimed
from safetensors.torch import load_file
from toys import assert_same_tensors

TWO = "engine.processes=2"
ENDLESS = "trainer.max_steps=1000000"

# Imports once, then forks the real command for each line on stdin, so that twenty starts take seconds.
FORKER = """
import os, sys
import ftcli.commands.train, transformers.models.llama.modeling_llama
from ftcli.cli.app import main
for _ in sys.stdin:
    if not (child := os.fork()):
        os.dup2(2, 1)
        main()
    print(child, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def steps_logged(project):
    path = project.output / "metrics.jsonl"
    return path.read_text().count('"train"') if path.exists() else 0


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def start(project):
    started = []

    def start(*arguments, program=("-m", "ftcli"), **options):
        command = [sys.executable, *program, "train", project.save(), *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def training(project, process):
    """Waits until the command has taken a step, and returns the processes under it."""
    wait_for(lambda: steps_logged(project) or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return sorted(psutil.Process(process.pid).children(recursive=True), key=lambda child: child.environ()["RANK"])


def gone(processes):
    try:
        return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_twenty_kills_at_random_moments_end_with_the_weights_of_an_unbroken_run(project, start):
    project.recipe["adapter"] = {"r": 4, "dropout": 0.2}
    project.recipe["data"]["eval"] = 2
    project.recipe["trainer"] |= {"max_steps": 150, "save_every": 1, "eval_every": 7}
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    forker = start(program=("-c", FORKER), stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, env=one_thread)
    chance, began, resumed_at = random.Random(0), None, set()
    for _ in range(20):
        print(file=forker.stdin, flush=True)
        child, state = int(forker.stdout.readline()), project.output / "run.json"
        wait_for(lambda: state.exists() and state.stat().st_mtime_ns != began)  # noqa: B023
        began = state.stat().st_mtime_ns
        if chance.random() < 0.8:  # otherwise it is killed while it reopens the folder
            target = steps_logged(project) + chance.randint(1, 3)
            wait_for(lambda: steps_logged(project) >= target)  # noqa: B023
        time.sleep(chance.uniform(0, 0.04))
        os.kill(child, signal.SIGKILL)
        assert int(forker.stdout.readline()) == -signal.SIGKILL
        resumed_at.add(steps_logged(project))
    assert len(resumed_at) > 10
    assert forker.communicate("\n")[0].split()[1] == "0"
    project.run("train", "output_dir=unbroken")
    for name in ("model/adapter_model.safetensors", "checkpoints/step-150/state-1.safetensors"):
        assert (project.output / name).read_bytes() == (project.folder / "unbroken" / name).read_bytes()
    for split in ("train", "eval"):
        ours, theirs = project.metrics(split), project.metrics(split, project.folder / "unbroken")
        assert list(map(untimed, ours)) == list(map(untimed, theirs))
    assert sorted(os.listdir(project.output / "checkpoints")) == ["step-149", "step-150"]


STUCK = """
import sys, time
from ftcli.training.step import Stepper
Stepper.train = lambda *_: (print("stuck", file=sys.stderr), time.sleep(600))
from ftcli.cli.app import main
main()
"""


@pytest.mark.slow
def test_a_second_signal_exits_at_once(start):
    process = start(program=("-c", STUCK))
    assert any("stuck" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert "A second signal" in process.stderr.readline()
    time.sleep(0.5)  # sooner, it would count as the same signal
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130


@pytest.mark.slow
def test_a_second_signal_exits_when_the_first_has_ended_the_reader_of_the_output(start):
    process = start(program=("-c", STUCK))
    assert any("stuck" in line for line in process.stderr)
    process.stderr.close()  # as tee does
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)
    assert process.wait(60) == 130


@pytest.mark.parametrize("processes", ["engine.processes=1", TWO])
@pytest.mark.slow
def test_a_hang_up_saves_and_stops_with_nobody_left_to_read(project, start, processes):
    process = start(ENDLESS, processes, start_new_session=True)
    training(project, process)
    process.stdout.close()
    process.stderr.close()
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(120) == 128 + signal.SIGHUP
    assert os.listdir(project.output / "checkpoints") == [f"step-{steps_logged(project)}"]


@pytest.mark.slow
def test_under_nohup_and_with_closed_pipes_training_goes_on_to_its_end(project, start):
    process = start("trainer.max_steps=60", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.stdout.close()
    process.stderr.close()
    wait_for(lambda: steps_logged(project) or process.poll() is not None)
    process.send_signal(signal.SIGHUP)
    assert (process.wait(120), project.state()["status"], steps_logged(project)) == (0, "finished", 60)


@pytest.mark.slow
def test_ranks_stop_together_on_ctrl_c_and_one_process_resumes(project, start):
    project.recipe["trainer"] |= {"max_steps": 300}
    project.recipe["optimizer"] = {"type": "sgd", "learning_rate": 0.01}
    process = start(TWO, "--json", start_new_session=True)
    ranks = training(project, process)
    assert len(ranks) == 2
    assert {c.laddr.ip for rank in ranks for c in rank.net_connections()} == {"127.0.0.1"}
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does: to the launcher and to every rank
    out, err = process.communicate(timeout=120)
    assert (process.returncode, json.loads(out)["steps"]) == (130, steps_logged(project))
    assert err.count("Training ") == err.count("Stopping") == 1
    assert gone(ranks) and project.state()["world_size"] == 2
    assert "Resuming" in project.run("train").stderr
    project.run("train", "output_dir=unbroken")
    saved = [load_file(project.folder / name / "model/model.safetensors") for name in ("run", "unbroken")]
    assert_same_tensors(*saved)


@pytest.mark.parametrize("victim", ["rank", "launcher"])
@pytest.mark.slow
def test_killing_one_process_leaves_none(project, start, victim):
    process = start(TWO, ENDLESS)
    ranks = training(project, process)
    (ranks[1] if victim == "rank" else process).kill()
    _, err = process.communicate(timeout=60)
    wait_for(lambda: gone(ranks), 60)
    if victim == "rank":
        assert process.returncode == 1
        assert err.count("error:") == 1 and "Rank 1 was ended by SIGKILL" in err and "Traceback" not in err


FAULTY = """
import os
if os.environ.get("RANK") == "1":
    from ftcli.training.step import Stepper
    Stepper.train = lambda *_: 1 / 0
"""


@pytest.mark.slow
def test_one_ranks_failure_ends_them_all_with_its_message(project, start):
    (project.folder / "sitecustomize.py").write_text(FAULTY)
    process = start(TWO, "engine.type=fsdp", "--json", env=os.environ | {"PYTHONPATH": str(project.folder)})
    out, err = process.communicate(timeout=240)
    assert (process.returncode, err.count("error:")) == (1, 1)
    assert "On rank 1: ZeroDivisionError" in json.loads(out)["error"]


@pytest.mark.slow
def test_bad_input_that_every_rank_finds_is_said_once(start):
    process = start(TWO, "adapter.target_modules=[v_porj]")
    _, err = process.communicate(timeout=240)
    assert (process.returncode, err.count("v_porj")) == (2, 1)


@pytest.mark.slow
def test_ranks_started_as_torchrun_starts_them_join_one_group(project, start):
    """The test holds the store, as torchrun's agent does, but on a socket that listens on loopback alone."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [start("engine.type=deepspeed", "--json", env=os.environ | shared | {"RANK": rank}) for rank in "01"]
    first, second = (node.communicate(timeout=240) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], first[1] + second[1]
    assert json.loads(first[0])["status"] == "finished" and second == ("", "")
    assert (project.state()["engine"], project.state()["world_size"]) == ("deepspeed", 2)


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
@pytest.mark.slow
def test_a_sharded_engine_runs_in_one_process(project, start, engine):
    process = start(f"engine.type={engine}")
    assert process.wait(240) == 0, process.stderr.read()
    project.run("train", "output_dir=plain")
    expected = [line["loss"] for line in project.metrics(output=project.folder / "plain")]
    assert [line["loss"] for line in project.metrics()] == pytest.approx(expected, rel=1e-5)


def test_validate_knows_what_this_machine_lacks(project, monkeypatch):
    monkeypatch.setattr("ftcli.recipe.machine.find_spec", lambda _: None)
    monkeypatch.setattr("ftcli.recipe.machine.glob.glob", lambda _: ["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidia2"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    said = project.run("validate", "engine={type: deepspeed, processes: 3}", status=2).stderr
    assert "not installed" in said and "there are 2 GPUs" in said
    project.run("preprocess", "engine={type: deepspeed, processes: 3}")
    assert (
        "fp16 does not work"
        in project.run("validate", "engine.type=deepspeed", "trainer.precision=fp16", status=2).stderr
    )
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "0")
    assert "the launcher started 4" in project.run("validate", TWO, status=2).stderr
