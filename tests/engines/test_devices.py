"""Choosing the device, saying why a GPU cannot be used, and finding the other machines."""

import json
import os
import socket
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from conftest import ftcli

from ftcli.engines import devices, joining
from ftcli.engines.launch import RENDEZVOUS
from ftcli.errors import InputError, RunError
from ftcli.recipe.schema import Device


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """A machine whose nvidia-smi lists two GPUs."""

    def gpus(driver="570.86.15", cuda="13.0"):
        (program := tmp_path / "bin/nvidia-smi").parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho {driver}\necho {driver}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * bool(cuda))  # which asks the driver alone

    return gpus


@pytest.mark.parametrize(
    ("driver", "cuda", "cause", "build"),
    [
        ("570.86.15", "13.0", "needs NVIDIA driver 580, and this is 570.86.15", "cu126"),
        ("470.57", "13.0", "Update the driver to 580", "cu130"),
        ("580.65.06", None, "is built for the CPU alone", "cu130"),
        ("535.104.05", None, "is built for the CPU alone", "cu126"),
    ],
)
def test_an_unusable_gpu_has_a_cause_and_a_pip_command(gpus, driver, cuda, cause, build):
    gpus(driver, cuda)
    said = devices.unusable_gpu()
    assert cause in said and "pip install --force-reinstall torch==2." in said and said.endswith(build)


def test_a_gpu_that_is_older_than_torchs_kernels_is_unusable(gpus, monkeypatch):
    gpus("580.65.06")
    answers = {"is_available": True, "get_arch_list": ["sm_75", "sm_100", "compute_120"], "get_device_name": "V100"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    assert "has no kernels for the V100" in devices.unusable_gpu()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    assert devices.unusable_gpu() is None


def test_auto_warns_and_trains_in_one_process_cuda_is_an_error_and_cpu_is_silent(project, gpus):
    gpus()
    said = project.run("train").stderr
    assert said.count("THE GPU IS NOT USED") == 2 and said.rstrip().endswith("set engine.device to cpu.")
    assert (project.state()["device"], project.state()["world_size"]) == ("cpu", 1)
    assert any("THE GPU IS NOT USED" in warning for warning in project.report()["warnings"])
    assert "THE GPU IS NOT USED" in ftcli("generate", project.output, "Hi", "--max-new-tokens=1").stderr

    for processes in ("auto", 1):
        said = project.run("train", "engine.device=cuda", f"engine.processes={processes}", status=2).stderr
        assert "engine.device is cuda" in said and "pip install" in said
    assert project.state()["status"] == "finished"

    assert "GPU" not in project.run("train", "engine.device=cpu", "--overwrite").stderr
    assert "GPU" not in ftcli("generate", project.output, "Hi", "--max-new-tokens=1").stderr


def test_a_gpu_that_is_hidden_on_purpose_gets_no_warning(gpus, monkeypatch):
    gpus(cuda=None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.idle_gpu_warning(Device.AUTO) is None


def test_a_device_that_is_not_there_is_an_error(project):
    assert "no NVIDIA GPU is visible" in project.run("train", "engine.device=cuda", status=2).stderr
    if not torch.backends.mps.is_available():
        assert "no Apple GPU" in project.run("train", "engine.device=mps", status=2).stderr
    assert "one process" in project.run("validate", "engine={device: mps, type: fsdp}", status=2).stderr


def test_a_run_from_a_gpu_can_be_used_on_a_laptop(project):
    project.run("train", "trainer.max_steps=1")
    state = project.state()
    state["recipe"]["engine"]["device"] = "cuda"
    (project.output / "run.json").write_text(json.dumps(state))
    ftcli("generate", project.output, "Hi", "--max-new-tokens=1")


def test_init_writes_cuda_only_on_a_machine_with_a_gpu(project, gpus):
    arguments = ["init", "rows.jsonl", "--prompt=text", "--completion=category", "--overwrite"]
    assert "device" not in ftcli(*arguments).stdout
    gpus()
    assert "engine: {device: cuda}" in ftcli(*arguments).stdout


@pytest.mark.parametrize(("visible", "local_rank", "index"), [(8, 5, 5), (1, 5, 0)])
def test_a_task_that_is_shown_only_its_own_gpu_takes_that(monkeypatch, visible, local_rank, index):
    monkeypatch.setattr(devices, "_cuda_works", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    assert devices.choose_device(Device.AUTO, local_rank, alone=False) == torch.device("cuda", index)


def test_a_gpu_that_other_programs_have_filled_is_an_error_with_a_fix(monkeypatch):
    def set_device(_):
        raise torch.AcceleratorError("CUDA error: out of memory\nCompile with TORCH_USE_CUDA_DSA")

    monkeypatch.setattr(devices, "_cuda_works", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    with pytest.raises(RunError, match=r"cannot start on GPU 0: CUDA error: out of memory.\n  See what holds it"):
        devices.choose_device(Device.AUTO)


@pytest.mark.parametrize("size", [1, 2])
def test_the_store_that_nccl_meets_through_waits_as_long_as_a_collective(tmp_path, size):
    with patch.dict(os.environ, {RENDEZVOUS: str(tmp_path)}):
        assert joining._meet(0, size).timeout == timedelta(hours=2)


def test_ranks_that_would_share_a_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    joining._require_a_gpu_each(SimpleNamespace(device=None, size=2, gather=lambda own: [own, "b"]))
    with pytest.raises(InputError, match="3 processes would share 2 GPUs"):
        joining._require_a_gpu_each(SimpleNamespace(device=None, size=3, gather=lambda own: [own, "b", "b"]))


def test_the_allocators_own_settings_are_left_alone(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    devices.choose_device(Device.CPU)
    assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ


@pytest.mark.parametrize(
    ("resolved", "expected"),
    [(["127.0.1.1", "192.0.2.1"], "cluster"), (["192.0.2.1", "192.0.2.1"], "cluster"), (["127.0.0.1"] * 2, None)],
)
def test_gloo_gets_the_interface_by_which_the_other_machines_reach_the_first(monkeypatch, resolved, expected):
    held = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "cluster": "192.0.2.1"}
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=one)] for name, one in held.items()}
    monkeypatch.setattr(joining.psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(joining, "_address_towards", lambda address: address)  # this is the first machine
    store = torch.distributed.HashStore()
    store.set("first_address/1", resolved[1])
    assert joining.shared_interface(store, 0, 2, resolved[0]) == expected
