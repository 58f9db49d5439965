"""`ftcli doctor`. A fault is planted in its worker processes through sitecustomize."""

import getpass
import json
import os
from pathlib import Path

import pytest
import torch
from conftest import ftcli
from families import shrunk_config
from toys import save_model, tiny_config, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from ftcli import api
from ftcli.commands.doctor import examination, random_models
from ftcli.commands.doctor.checks import CHECKS
from ftcli.commands.doctor.random_models import cut_down
from ftcli.recipe.models import BaseModel
from ftcli.training.speed import ForwardCost

WRONG_KERNEL = """
import torch.nn.functional as F
attend = F.scaled_dot_product_attention
F.scaled_dot_product_attention = lambda q, k, *rest, **more: attend(q, k.detach(), *rest, **more)
"""
WRONG_COLLECTIVE = """
import torch.distributed as dist
reduce = dist.all_reduce
dist.all_reduce = lambda tensor: reduce(tensor, dist.ReduceOp.MAX)
"""
WRONG_PRECISION = """
import torch
import torch.nn.functional as F
linear = F.linear
def lossy(*given):
    result = linear(*given)
    return result * 1.3 if result.dtype == torch.float16 else result
F.linear = lossy
"""
BARE_AND_OFFLINE = """
import socket, sys
for name in ("datasets", "pyarrow", "pandas", "openpyxl", "rouge_score", "sacrebleu", "math_verify", "trl"):
    sys.modules[name] = None
def refuse(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        open(NETWORK_LOG, "a").write(repr(arguments))
        raise OSError("no network")
sys.addaudithook(refuse)
"""
# In place of two checks that need no heavy library.
CRASH_AND_HANG = """
import getpass, os, signal, sys, time, types
class Sandbox:
    def __init__(self, folder, name):
        self.figures = {}
def leak(sandbox, name):
    raise OSError(f"{os.path.expanduser('~')}/cache is not {getpass.getuser()}'s: {os.environ['HF_TOKEN']}")
sys.modules["ftcli.commands.doctor.sandbox"] = types.SimpleNamespace(Sandbox=Sandbox)
sys.modules["ftcli.commands.doctor.machine"] = types.SimpleNamespace(
    device=lambda sandbox: os.kill(os.getpid(), signal.SIGSEGV), disk=lambda sandbox: time.sleep(600)
)
sys.modules["ftcli.commands.doctor.runs"] = types.SimpleNamespace(precision=leak, export=lambda sandbox: "reached")
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))

    return plant


def doctor(*names, recipe=(), status=0):
    document = json.loads(ftcli("doctor", *recipe, "--json", *(f"--only={n}" for n in names), status=status).stdout)
    assert document["passed"] == (status == 0)
    assert all(check.keys() == {"name", "status", "detail"} for check in document["checks"])
    return document, {check["name"]: check for check in document["checks"]}


FOR_A_GPU = {"flex_attention", "compiled_layers", "cuda_graphs", "bf16", "fp8", "liger", "training_graphs"}
FOR_A_GPU |= {"flash_attention", "flash_attention_3", "flash_attention_4", "cudnn_attention"}


def with_status(checks, status):
    return [name for name, check in checks.items() if check["status"] == status]


@pytest.mark.slow
@pytest.mark.gpu
def test_every_check_passes_offline_and_without_any_data_library(plant, tmp_path):
    plant(BARE_AND_OFFLINE.replace("NETWORK_LOG", repr(str(tmp_path / "network"))))
    document, checks = doctor()
    assert list(checks) == list(CHECKS) and not (tmp_path / "network").exists()
    assert set(with_status(checks, "skipped")) <= FOR_A_GPU | {"vllm_lora", "vllm_full"}
    assert document["versions"]["torch"] in torch.__version__ and document["device"]["memory_bytes"] > 1e9
    ours, plain = document["speed"]["ftcli"], document["speed"]["plain"]
    assert ours["first_loss"] == pytest.approx(plain["first_loss"], 2e-3)  # so the two did the same work
    assert ours["estimated_bytes"] and ours["peak_bytes"] and ours["tokens_per_second"] and plain["matrix_share"]
    assert str(Path.home()) + "/" not in json.dumps(document)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "name"),
    [(WRONG_KERNEL, "tree_attention"), (WRONG_COLLECTIVE, "collectives"), (WRONG_PRECISION, "fp16")],
    ids=["kernel", "collective", "precision"],
)
def test_each_fault_alone_fails_only_the_checks_that_depend_on_it(plant, fault, name):
    plant(fault)
    _, checks = doctor("device", "fp16", "tree_attention", "sampler", "collectives", status=1)
    failed = with_status(checks, "failed")
    assert all(checks[one]["detail"].endswith(CHECKS[one].fix) for one in failed)
    assert ("all_reduce gave a wrong result" in checks["collectives"]["detail"]) == (fault == WRONG_COLLECTIVE)
    assert failed == (["fp16", name] if fault == WRONG_KERNEL else [name])  # a step in fp16 needs the kernel too


def test_a_crash_or_a_hang_stops_no_other_check_and_nothing_private_is_said(plant, monkeypatch):
    plant(CRASH_AND_HANG)
    monkeypatch.setattr(examination, "TIMEOUT", 5)
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    document, checks = doctor("device", "disk", "fp32", "export", status=1)
    assert "crashed with SIGSEGV" in checks["device"]["detail"] and "within 5 seconds" in checks["disk"]["detail"]
    assert "~/cache is not <user>'s: <secret>" in checks["fp32"]["detail"]
    assert checks["export"] == {"name": "export", "status": "passed", "detail": "reached"}
    assert getpass.getuser() not in json.dumps(document["checks"])
    said = ftcli("doctor", "--only", "fp32", "--only", "export", status=1).stdout
    assert "passed  export" in said and "Failed: fp32." in said


@pytest.mark.slow
def test_with_a_recipe_it_uses_that_model_and_needs_none_of_its_data(project):
    types = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    model = tiny_model("gemma3_text", num_hidden_layers=6, layer_types=types, head_dim=16)
    project.recipe |= {"base_model": str(save_model(model, project.folder / "gemma")), "adapter": {"r": 4}}
    project.recipe["data"]["train"] = "missing.jsonl"
    document = api.doctor(project.save(), only=["tree_attention", "sampler", "sft", "speed"])
    assert [check["status"] for check in document["checks"]] == ["passed"] * 4, document["checks"]
    assert document["checks"][0]["detail"].startswith("gemma3_text in fp32")
    del model.model.layers[3:]
    assert document["speed"]["ftcli"]["parameters"] == model.num_parameters()


def test_a_config_is_cut_to_the_fewest_layers_that_have_each_type(tmp_path):
    types = ["sliding_attention"] * 3 + ["full_attention"] * 5
    tiny_config("gemma3_text", num_hidden_layers=8, layer_types=types).save_pretrained(tmp_path)
    config = random_models.cut_down(BaseModel(name=str(tmp_path)), vocabulary=512)
    assert (config.num_hidden_layers, list(config.layer_types), config.vocab_size) == (4, types[:4], 512)


def test_the_arithmetic_is_what_torch_counts_without_attention():
    from torch.utils.flop_counter import FlopCounterMode

    model = tiny_model()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 7, dtype=torch.long), logits_to_keep=3)
    assert ForwardCost.of(model).operations(7, 3) == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_bad_arguments_are_refused_before_any_check(project):
    assert "Did you mean sampler?" in ftcli("doctor", "--only", "sampeler", status=2).stderr
    project.recipe["engine"] = {"device": "gpu"}
    assert "engine.device" in project.run("doctor", status=2).stderr


@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text"])
def test_a_model_is_cut_down_with_its_shared_keys_and_its_layers_own_settings(family, tmp_path):
    layers = {"num_hidden_layers": 8, "layer_types": ["sliding_attention", "full_attention"] * 4}
    shrunk_config(family, **layers, num_kv_shared_layers=4).save_pretrained(tmp_path)
    cut_down(BaseModel(name=str(tmp_path))).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert [layer.self_attn.is_kv_shared_layer for layer in model.model.layers] == [False, False, True, True]
    assert model(torch.tensor([[5, 6, 7]])).logits.isfinite().all()
