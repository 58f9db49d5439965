"""The CUDA path without a GPU: whole runs on a simulated one, and the attention kernels compiled for real ones."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import patch

import agents
import fake_cuda
import pytest
import rank_worker
import torch
from conftest import JUDGED, REWARDS, Project, ftcli
from fake_cuda.cards import SHARED_MEMORY
from families import shrunk_model
from toys import save_model, tiny_model

from ftcli.engines.launch import launch
from tests.engines import test_engines

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.version.cuda is not None or not shutil.which("g++"),
    reason="needs Linux, g++ and a CPU build of torch",
)

SAMPLING = "sampling: {max_new_tokens: 12, top_p: 0.9}"
GRPO = f"trainer={{type: grpo, rewards: [rewards.py:even], group_size: 4, beta: 0.1, chord: {{phi: true}}, {SAMPLING}}}"
LORA = "adapter.r=2"
RUNS = {
    "sft": [LORA, "trainer.activation_checkpointing=offloaded"],
    "dpo": [LORA, "trainer.type=dpo"],
    "kto": [LORA, "trainer.type=kto"],
    "reward": [LORA, "trainer.type=reward"],
    "gkd": [LORA, f"trainer={{type: gkd, teacher: teacher, on_policy: 1, {SAMPLING}}}"],
    "grpo": [LORA, GRPO],
    "agent": [LORA, "trainer={type: grpo, environment: shelf.py:Talker, max_turns: 3, group_size: 4}"],
    "by subtree": ["engine.attention=sdpa", "optimizer.type=adafactor"],
    "long prompt": [LORA, f"data.system={'xq' * 30}"],
    "muon_clip": ["base_model=fused", "optimizer={type: muon_clip, tau: 1}"],
    "hybrid": ["base_model=hybrid", LORA, GRPO],
    "experts": ["base_model=experts", "adapter={r: 2, experts: true}"],
}
FAULTS = {
    "left on the host": "kto",
    "blocking upload": "sft",
    "cache indexed by lists": "grpo",
    "tokens read at once": "grpo",
    "a step waits": "grpo",
    "a graph's input moves": "grpo",
}
COMMON = ["trainer.max_steps=2", "trainer.batch_size=3", "trainer.micro_batch_tokens=60", "trainer.precision=fp32"]


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    return fake_cuda.build_stub(tmp_path_factory.mktemp("stub"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its model has many stop tokens, so that rows leave the cache at many different steps."""
    folder = tmp_path_factory.mktemp("simulated")
    project = Project(folder, save_model(tiny_model(eos_token_id=[3, *range(20, 400, 9)]), folder / "base"))
    save_model(tiny_model("qwen3"), folder / "teacher")
    save_model(tiny_model("phi3"), folder / "fused")
    save_model(shrunk_model("qwen3_5_text", eos_token_id=[3, *range(20, 400, 9)]), folder / "hybrid")
    save_model(tiny_model("gpt_oss"), folder / "experts")
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "shelf.py").write_text(agents.CODE)
    project.write_rows([row | {"answer": row["chosen"]} for row in JUDGED])
    project.recipe["data"] = {"train": "rows.jsonl", "eval": 2}
    return project


def uses_of(run):
    return [["generate", run, "Hi", "--max-new-tokens=8"], ["evaluate", run], ["export", run, "--overwrite"]]


@pytest.fixture(scope="module")
def simulated(stub, project):
    cases = {name: {"overrides": [*overrides, *COMMON]} for name, overrides in RUNS.items()}
    cases |= {fault: cases[name] | {"fault": fault} for fault, name in FAULTS.items()}
    automatic = [LORA, *COMMON, "trainer.precision=auto"]
    cases |= {f"sm{number}": {"overrides": automatic, "architecture": number} for number in (75, 90)}
    cases["compiled"] = {"overrides": [*cases["sft"]["overrides"], "engine.compile=true", "trainer.tf32=true"]}
    cases["used"] = {"overrides": [LORA, *COMMON, "evaluation.metrics=[exact_match]"], "commands": uses_of("runs/used")}
    cases["bf16 on a T4"] = {"overrides": [*COMMON, "trainer.precision=bf16"], "architecture": 75}
    cases["bf16 on a T4"]["commands"] = [["generate", "runs/sm90", "Hi", "--max-new-tokens=2"]]
    served = [LORA, GRPO, "trainer.sampling={engine: vllm, gpus: [1], top_p: 1}"]
    cases["vllm in fp32"] = {"overrides": [*served, *COMMON]}
    for name, case in cases.items():
        case |= {"recipe": project.save(), "overrides": [*case["overrides"], f"output_dir=runs/{name}"]}
    return fake_cuda.run(stub, "training", cases, project.folder)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_on_cuda_gives_the_cpus_steps_and_waits_only_at_a_steps_end(simulated, project, monkeypatch, name):
    found = simulated[name]
    assert found["error"] is None, found["error"]
    in_transformers = ["read in transformers"] * (name == "hybrid")  # it looks for padding
    assert found["waits"] == in_transformers and found["loaded_on"] == ["cuda"]
    # A step reads its losses and its gradient's norm, and any experts' load or attention logits.
    step_waits = [wait for wait in found["step_waits"] if wait not in in_transformers]
    assert step_waits == ["read"] * (2 + (name in ("experts", "muon_clip")))
    assert any("through FlexAttention" in line for line in found["said"]) == (name != "by subtree")
    assert not any("does not suit" in line or "do not suit" in line for line in found["said"])
    assert any("pip install causal-conv1d" in line for line in found["said"]) == (name == "hybrid")
    assert (found["replays"] > 10) == (name in ("gkd", "grpo", "agent"))

    monkeypatch.chdir(project.folder)
    project.run("train", *RUNS[name], *COMMON, "--overwrite")
    expected = list(map(json.loads, (project.output / "metrics.jsonl").read_text().splitlines()))
    for ours, theirs in zip(found["metrics"], expected, strict=True):
        compared = theirs.keys() - {"seconds", "computed_tokens", "split"}  # on a GPU, a row stops one token late
        assert {key: ours[key] for key in compared} == pytest.approx({key: theirs[key] for key in compared}, 1e-4, 1e-5)


@pytest.mark.slow
def test_each_fault_is_caught_when_it_is_put_back(simulated):
    assert "Expected all tensors to be on the same device" in simulated["left on the host"]["error"]
    assert simulated["blocking upload"]["waits"] == ["blocking upload"]
    assert simulated["cache indexed by lists"]["waits"] == ["blocking upload"]
    assert simulated["tokens read at once"]["waits"] == ["read"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "why"), [("a step waits", "synchronizing"), ("a graph's input moves", "scores differ")]
)
def test_a_step_that_cannot_be_replayed_is_run_without_graphs(simulated, fault, why):
    found = simulated[fault]
    assert any("slower without CUDA graphs" in line and why in line for line in found["said"])
    losses = [line["loss"] for line in simulated["grpo"]["metrics"] if "loss" in line]
    assert [line["loss"] for line in found["metrics"] if "loss" in line] == pytest.approx(losses, 1e-4, 1e-5)


@pytest.mark.slow
def test_a_t4_gets_fp16_and_no_flex_attention_and_an_h100_no_cudnn(simulated):
    assert "Running on cuda in fp16: prefix tree, chunked head" in simulated["sm75"]["said"]
    assert "Running on cuda in bf16: prefix tree through FlexAttention, chunked head" in simulated["sm90"]["said"]
    for found in (simulated["sm75"], simulated["sm90"]):
        assert found["error"] is None and found["waits"] == []
        assert found["cudnn"] is False and found["allocator"] == "expandable_segments:True"


@pytest.mark.slow
def test_compiled_layers_and_larger_chunks_give_the_same_steps(simulated):
    found = simulated["compiled"]
    assert found["error"] is None and any(line.endswith("chunked head, compiled") for line in found["said"])
    losses = [[line["loss"] for line in simulated[name]["metrics"]] for name in ("compiled", "sft")]
    assert losses[0] == pytest.approx(losses[1], 1e-5)


@pytest.mark.slow
def test_a_run_answers_scores_and_exports_on_cuda_as_on_the_cpu(simulated, project, monkeypatch):
    monkeypatch.chdir(project.folder)
    answer, scores, export = map(json.loads, simulated["used"]["printed"])
    expected = [json.loads(ftcli(*command, "--json").stdout) for command in uses_of("runs/used")[:2]]
    assert answer == expected[0] and "error" not in export
    assert scores["metrics"].keys() == expected[1]["metrics"].keys()
    assert scores["metrics"]["loss"]["tuned"] == pytest.approx(expected[1]["metrics"]["loss"]["tuned"], 1e-5)


@pytest.mark.slow
def test_what_a_gpu_cannot_do_is_refused_but_a_t4_answers_with_a_run_from_an_h100(simulated):
    assert "vLLM runs adapters only in half precision" in simulated["vllm in fp32"]["error"]
    assert "this GPU has no bf16" in simulated["bf16 on a T4"]["error"]
    assert "error" not in json.loads(simulated["bf16 on a T4"]["printed"][0])


# ZeRO gets its overlapped reduction and its pinned buffers only on a GPU. Offloading moves tensors only there.
ON_TWO_GPUS = {
    "adamw-full": ["ddp", "zero1", "zero2-offload", "zero3-offload", "fsdp-offload"],
    "team": ["ddp-team"],
}


@pytest.fixture(scope="module")
def on_two_gpus(stub, tmp_path_factory):
    """Each case is stopped after two steps and resumed, with DeepSpeed's and FSDP's own code for CUDA."""
    runs = test_engines.Runs(tmp_path_factory.mktemp("two-gpus"))
    cases = [
        runs.case(name, engine, engine, stop_after=step) | {"checked": True}
        for name, engines in ON_TWO_GPUS.items()
        for engine in engines
        for step in (2, None)
    ]
    (runs.folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, rank_worker.__file__, str(runs.folder / "cases.json")]
    with patch.dict(os.environ, fake_cuda.environment(stub, gpus=2), clear=True):
        assert launch(command, 2, lambda: None) == 0
    return runs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), [(name, one) for name in ON_TWO_GPUS for one in ON_TWO_GPUS[name]])
def test_two_gpus_give_the_steps_of_one_process_on_the_cpu(on_two_gpus, name, engine):
    state = json.loads((on_two_gpus.folder / "runs" / name / engine / "run.json").read_text())
    assert (state["device"], state["world_size"], state["status"]) == ("cuda", 2, "finished")
    test_engines.assert_close(on_two_gpus.result(name, engine), on_two_gpus.alone(name), 1e-4)


@pytest.mark.slow
def test_doctors_checks_for_a_gpu_pass(stub):
    names = ["device", "flex_attention", "cuda_graphs", "collectives"]
    command = [sys.executable, "-m", "ftcli", "doctor", "--json", *(f"--only={name}" for name in names)]
    done = subprocess.run(command, env=fake_cuda.environment(stub, gpus=1), capture_output=True, text=True)
    checks = json.loads(done.stdout)["checks"]
    assert [check["status"] for check in checks] == ["passed"] * len(names), checks


LENGTHS = [33, 300, 256, 1024, 4097, 777]
KERNELS = [(architecture, width) for architecture in (80, 86, 89, 90) for width in (64, 128, 256)]
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")


@pytest.mark.slow
def test_varied_lengths_compile_one_forward_and_one_backward_graph(stub, tmp_path):
    cases = {"ours": {"work": "count", "lengths": LENGTHS}}
    cases["static"] = {"work": "count", "lengths": LENGTHS[:2], "fault": "static lengths"}
    assert fake_cuda.run(stub, "compiling", cases, tmp_path) == {"ours": 2, "static": 4}


@pytest.fixture(scope="module")
def kernels(stub, tmp_path_factory):
    """Each with a window and a soft-cap, which take a little more shared memory than a plain layer."""
    common = {"work": "compile", "cap": 50.0, "window": 512}
    cases = {f"{number} {width}": {"architecture": number, "width": width} for number, width in KERNELS}
    cases["fp16"] = {"architecture": 89, "width": 256, "dtype": "float16"}
    cases["fp32"] = {"architecture": 89, "width": 128, "dtype": "float32"}
    cases["sinks"] = {"architecture": 90, "width": 64, "sinks": True, "cap": None}
    cases["fault"] = {"architecture": 89, "width": 256, "fault": "torch's own tiles"}
    cases = {name: common | case for name, case in cases.items()}
    return fake_cuda.run(stub, "compiling", cases, tmp_path_factory.mktemp("kernels"))


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(("architecture", "width"), KERNELS)
def test_both_kernels_compile_fit_shared_memory_and_use_the_tensor_cores(kernels, architecture, width):
    forward, backward = kernels[f"{architecture} {width}"]
    assert max(forward["shared"], backward["shared"]) <= SHARED_MEMORY[architecture]
    assert forward["tensor_cores"] and backward["tensor_cores"]


@pytest.mark.slow
@needs_triton
def test_sinks_and_chunks_compile(kernels):
    assert [kernel["tensor_cores"] for kernel in kernels["sinks"]] == [True, True]


@pytest.mark.slow
@needs_triton
def test_on_an_rtx_4090_our_tiles_fit_in_every_precision_and_torchs_own_do_not(kernels):
    assert all(kernel["shared"] <= SHARED_MEMORY[89] for kernel in kernels["fp16"] + kernels["fp32"])
    assert all(kernel["shared"] > SHARED_MEMORY[89] for kernel in kernels["fault"])
