"""The CUDA path without a GPU: whole runs on a simulated one, and the attention kernels compiled for real ones."""

import json
import shutil
import sys
from importlib.util import find_spec

import agents
import fake_cuda
import pytest
import torch
from conftest import JUDGED, REWARDS, Project
from fake_cuda.cards import SHARED_MEMORY
from families import shrunk_model
from toys import save_model, tiny_model

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.version.cuda is not None or not shutil.which("g++"),
    reason="needs Linux, g++ and a CPU build of torch",
)

SAMPLING = "sampling: {max_new_tokens: 12, top_p: 0.9}"
GRPO = f"trainer={{type: grpo, rewards: [rewards.py:even], group_size: 4, beta: 0.1, chord: {{phi: true}}, {SAMPLING}}}"
LORA = "adapter.r=2"
RUNS = {
    "sft": [LORA, "trainer.activation_checkpointing=true"],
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


@pytest.fixture(scope="module")
def simulated(stub, project):
    cases = {name: {"overrides": [*overrides, *COMMON]} for name, overrides in RUNS.items()}
    cases |= {fault: cases[name] | {"fault": fault} for fault, name in FAULTS.items()}
    automatic = [LORA, *COMMON, "trainer.precision=auto"]
    cases |= {f"sm{number}": {"overrides": automatic, "architecture": number} for number in (75, 90)}
    for index, case in enumerate(cases.values()):
        case |= {"recipe": project.save(), "overrides": [*case["overrides"], f"output_dir=simulated-{index}"]}
    return fake_cuda.run(stub, "training", cases, project.folder)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_on_cuda_gives_the_cpus_steps_and_waits_only_at_a_steps_end(simulated, project, monkeypatch, name):
    found = simulated[name]
    assert found["error"] is None, found["error"]
    in_transformers = ["read in decoder.py:_hidden", "read in scorer.py:hidden_states"]  # it looks for padding
    in_transformers *= name == "hybrid"
    assert found["waits"] == in_transformers and found["loaded_on"] == ["cuda"]
    at_the_end = [
        "read in terms.py:_added_up",
        "read in ddp.py:_norm",
    ]  # the loss and metrics, and the gradient's norm
    at_the_end = at_the_end[:1] * (name == "experts") + at_the_end  # and their load
    step_waits = [wait for wait in found["step_waits"] if wait not in in_transformers]
    assert step_waits == at_the_end + ["read in qk_clip.py:apply"] * (name == "muon_clip")
    assert any("through FlexAttention" in line for line in found["said"]) == (name != "by subtree")
    assert not any("does not suit" in line or "do not suit" in line for line in found["said"])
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
    assert "blocking upload in scorer.py:_tensor" in simulated["blocking upload"]["waits"]
    assert simulated["cache indexed by lists"]["waits"] == ["blocking upload in decoder.py:_close_up"]
    assert simulated["tokens read at once"]["waits"] == ["read in sampler.py:draw"]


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
