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
from conftest import JUDGED, REWARDS, TIMES, Project, ftcli
from fake_cuda.cards import SHARED_MEMORY
from families import shrunk_model
from packed_checkpoints import KINDS
from toys import save_model, tiny_model

from ftcli.engines.launch import launch
from tests.engines import test_engines

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.version.cuda is not None or not shutil.which("g++"),
    reason="needs Linux, g++ and a CPU build of torch",
)
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")

SAMPLING = "sampling: {max_new_tokens: 12, top_p: 0.9}"
GRPO = f"trainer={{type: grpo, rewards: [rewards.py:even], group_size: 4, beta: 0.1, chord: {{phi: true}}, {SAMPLING}}}"
LORA = "adapter.r=2"
RUNS = {
    "sft": [LORA, "trainer.activation_checkpointing=true"],
    "offloaded": [LORA, "trainer.activation_checkpointing=offloaded"],
    "dropout": [LORA, "adapter.dropout=0.2"],
    "new tokens": [LORA, "preprocessing.new_special_tokens=[<new>]"],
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
    "quantize_for": [LORA, "trainer.quantize_for=q8_0"],
}
PACKED = ["base_model={name: packed, quantize_embeddings: true}", "adapter={r: 2, experts: true}", GRPO]
BF16 = ["trainer.precision=bf16", "trainer.max_steps=4", "optimizer.learning_rate=0.01"]
IN_BF16 = {
    "flash": [LORA, *BF16],
    "flash, full": [*BF16, "base_model=windowed", "trainer.activation_checkpointing=true"],
    "flash, qlora": [LORA, *BF16, "base_model.quantization=nf4", "trainer.activation_checkpointing=true"],
    "cudnn": [LORA, *BF16, "trainer.micro_batch_tokens=1"],
    "fp8": [LORA, *BF16, "trainer.precision=fp8", "engine.compile=false"],
}
COMPACT = [*BF16, "optimizer.compact=true", "trainer.quantize_for=fp8"]
ONE_ROW = ["trainer.batch_size=1", "data.eval=null", "data.shuffle=false"]  # since Triton's interpreter is slow
WITH_LIGER = {
    "liger": [LORA, "base_model=llama", *ONE_ROW],
    "liger, gemma": ["base_model=gemma", "trainer.type=dpo", *ONE_ROW],
}
RATES = [LORA, "optimizer.learning_rate=auto", "trainer.max_steps=4"]
ONE_PASS = [LORA, *BF16, "trainer.micro_batch_tokens=4096", "trainer.batch_size=10"]
DEEP = {"2 layers": ONE_PASS, "6 layers": [*ONE_PASS, "base_model=deep"]}
FAULTS = {
    "a graph's tables are stale": "sft",
    "a recording fails": "sft",
    "a recording has no memory": "sft",
    "flash is wrong": "flash",
    "flash fails": "flash",
    "cudnn is wrong": "cudnn",
    "liger is wrong": "liger",
    "liger fails": "liger",
    "fp8 is wrong": "fp8",
    "step 2 is not finite": "flash",
    "left on the host": "kto",
    "blocking upload": "offloaded",
    "cache indexed by lists": "grpo",
    "tokens read at once": "grpo",
    "a step waits": "grpo",
    "a graph's input moves": "grpo",
}
# The only checks that some cases run. The other cases run all.
CHECKED = {
    ("liger", "liger is wrong", "liger fails"): ["liger"],
    ("flash is wrong", "cudnn is wrong", "fp8 is wrong", "cudnn", "fp8"): ["flash2", "cudnn", "fp8"],
    ("a graph's tables are stale",): ["training_graphs"],
    ("a step waits", "a graph's input moves"): ["cuda_graphs"],
    ("liger, gemma", "2 layers", "6 layers", "flash fails", "step 2 is not finite", "a recording fails"): ["padding"],
    ("a recording has no memory", "left on the host", "blocking upload"): ["padding"],
    ("cache indexed by lists", "tokens read at once", "kto", "reward", "gkd", "agent", "offloaded"): ["kv_cache"],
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
    save_model(tiny_model("mistral", sliding_window=9), folder / "windowed")
    save_model(tiny_model(num_hidden_layers=1), folder / "llama")
    save_model(tiny_model("gemma2", num_hidden_layers=1, layer_types=["full_attention"]), folder / "gemma")
    save_model(tiny_model(num_hidden_layers=6), folder / "deep")
    save_model(tiny_model("phi3"), folder / "fused")
    KINDS["fp8"](folder)
    save_model(shrunk_model("qwen3_5_text", eos_token_id=[3, *range(20, 400, 9)]), folder / "hybrid")
    save_model(tiny_model("gpt_oss"), folder / "experts")
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "shelf.py").write_text(agents.CODE)
    project.write_rows([row | {"answer": row["chosen"]} for row in JUDGED])
    project.recipe["data"] = {"train": "rows.jsonl", "eval": 2}
    return project


def uses_of(run):
    return [["generate", run, "Hi", "--max-new-tokens=8"], ["evaluate", run], ["export", run, "--overwrite"]]


def all_cases(project):
    cases = {name: {"overrides": [*overrides, *COMMON]} for name, overrides in RUNS.items()}
    cases |= {name: {"overrides": [*COMMON, *overrides]} for name, overrides in (IN_BF16 | DEEP).items()}
    cases |= {name: {"overrides": [*COMMON, *overrides], "with_liger": True} for name, overrides in WITH_LIGER.items()}
    cases |= {"packed": {"overrides": [*PACKED, *COMMON]}, "compact": {"overrides": [*COMMON, *COMPACT]}}
    cases |= {fault: cases[name] | {"fault": fault} for fault, name in FAULTS.items()}
    for names, checked in CHECKED.items():
        for name in names:
            cases[name]["checked"] = checked
    automatic = [LORA, *COMMON, "trainer.precision=auto"]
    cases |= {f"sm{number}": {"overrides": automatic, "architecture": number} for number in (75, 90)}
    cases["rates"] = {"overrides": [*COMMON, *RATES], "checked": ["training_graphs"]}
    cases["compiled"] = {"overrides": [*cases["sft"]["overrides"], "engine.compile=true", "trainer.tf32=true"]}
    cases["used"] = {"overrides": [LORA, *COMMON, "evaluation.metrics=[exact_match]"], "commands": uses_of("runs/used")}
    cases["bf16 on a T4"] = {"overrides": [*COMMON, "trainer.precision=bf16"], "architecture": 75}
    cases["bf16 on a T4"]["commands"] = [["generate", "runs/sm90", "Hi", "--max-new-tokens=2"]]
    served = [LORA, GRPO, "trainer.sampling={engine: vllm, gpus: [1], top_p: 1}"]
    cases["vllm in fp32"] = {"overrides": [*served, *COMMON]}
    for name, case in cases.items():
        case |= {"recipe": project.save(), "overrides": [*case["overrides"], f"output_dir=runs/{name}"]}
    raced = [*cases["flash"]["overrides"], "trainer.micro_batch_tokens=auto", "trainer.batch_size=12"]
    raced = {"recipe": project.save(), "overrides": [*raced, "output_dir=runs/raced"], "fault": "a race has a winner"}
    raced |= {"has_race": True, "checked": ["padding"]}
    dropout = cases["dropout"] | {
        "overrides": [*cases["dropout"]["overrides"], "output_dir=runs/stopped"],
        "checked": ["padding"],
    }
    cases |= {"dropout, stopped": dropout | {"stop_after": 1}, "dropout, resumed": dropout}
    cases["raced"] = raced | {"stop_after": 1}
    refused = raced | {"fault": "a race is refused"}
    cases["cached"] = refused | {"overrides": [*raced["overrides"], "output_dir=runs/cached"]}
    cases["resumed"] = refused
    return cases


@pytest.fixture(scope="module")
def simulated(stub, project):
    return fake_cuda.run(stub, "training", all_cases(project), project.folder)


def on_the_cpu(project, monkeypatch, overrides):
    monkeypatch.chdir(project.folder)
    project.run("train", *overrides, "--overwrite")
    return list(map(json.loads, (project.output / "metrics.jsonl").read_text().splitlines()))


def assert_same_steps(found, expected, tolerance=1e-4):
    assert found["error"] is None, found["error"]
    for ours, theirs in zip(found["metrics"], expected, strict=True):
        compared = theirs.keys() - {*TIMES, "computed_tokens", "split"}  # on a GPU, a row stops one token late
        assert {key: ours[key] for key in compared} == pytest.approx(
            {key: theirs[key] for key in compared}, tolerance, 1e-5
        )


def used(found):
    assert found["error"] is None, found["error"]
    return set(found["state"]["optimizations"])


def was_said(found, words):
    return any(words in line for line in found["said"])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_on_cuda_gives_the_cpus_steps_and_waits_at_most_at_a_steps_end(simulated, project, monkeypatch, name):
    found = simulated[name]
    assert used(found) >= {"prefix_tree", "fused_layers"}
    assert found["waits"] == [] and found["loaded_on"] == ["cuda"]
    runs_ahead = name in (
        "sft",
        "dpo",
        "reward",
        "kto",
        "long prompt",
        "experts",
        "dropout",
        "quantize_for",
        "new tokens",
    )
    assert found["step_waits"] == ["read"] * (not runs_ahead)  # of the gradient's norm
    assert was_said(found, "through FlexAttention") == (name != "by subtree")
    assert not any(was_said(found, words) for words in ("does not suit", "do not suit", "Going on without"))
    assert was_said(found, "pip install causal-conv1d") == (name == "hybrid")
    assert ("training_graphs" in used(found)) == runs_ahead
    if name in ("gkd", "grpo", "agent", "hybrid"):
        assert "cuda_graphs" in used(found) and found["replays"] > 10
    if name != "dropout":  # padding changes the draws
        assert_same_steps(found, on_the_cpu(project, monkeypatch, [*RUNS[name], *COMMON]))


@pytest.mark.slow
def test_packed_experts_and_compact_tuning_give_the_cpus_steps(simulated, project, monkeypatch):
    """Both wait for the device within a step: for the experts' counts of tokens, and for the gradient's norm."""
    assert_same_steps(simulated["packed"], on_the_cpu(project, monkeypatch, [*PACKED, *COMMON]))
    losses = [line["loss"] for line in on_the_cpu(project, monkeypatch, [*COMMON, *COMPACT])]
    assert used(simulated["compact"]) >= {"flash2", "cudnn"}
    assert [line["loss"] for line in simulated["compact"]["metrics"]] == pytest.approx(losses, 2e-2)


@pytest.mark.slow
def test_rates_race_on_recorded_and_queued_steps_as_on_the_cpu(simulated, project, monkeypatch):
    found = simulated["rates"]
    rank_worker.shorten_races(monkeypatch.setattr)
    assert_same_steps(found, on_the_cpu(project, monkeypatch, [*COMMON, *RATES]))
    assert "training_graphs" in used(found)
    ours, theirs = (state["rate_race"]["contenders"] for state in (found["state"], project.state()))
    assert ours == [contender | {"losses": pytest.approx(contender["losses"], 1e-5)} for contender in theirs]


@pytest.mark.slow
def test_dropout_draws_the_same_whenever_a_graph_is_recorded(simulated):
    assert simulated["dropout, stopped"]["state"]["status"] == "stopped"
    assert_same_steps(simulated["dropout, resumed"], simulated["dropout"]["metrics"], tolerance=0)


@pytest.mark.parametrize("name", IN_BF16)
@pytest.mark.slow
def test_the_kernels_for_half_precision_stay_near_the_cpus_steps(simulated, project, monkeypatch, name):
    found = simulated[name]
    assert used(found) >= {"flash2", "cudnn", "training_graphs"} and found["step_waits"] == []
    assert name.partition(",")[0] in found["kernels"]
    monkeypatch.setattr("ftcli.forward.fused.fp8.NARROWEST", 16)
    losses = [line["loss"] for line in on_the_cpu(project, monkeypatch, [*COMMON, *IN_BF16[name]])]
    assert [line["loss"] for line in found["metrics"]] == pytest.approx(losses, 2e-2)
    assert losses[-1] < 0.8 * losses[0]  # so a graph that read stale weights would be seen


@pytest.mark.parametrize("name", WITH_LIGER)
@pytest.mark.slow
@needs_triton
def test_ligers_kernels_give_the_cpus_steps(simulated, project, monkeypatch, name):
    found = simulated[name]
    assert used(found) >= {"liger", "training_graphs"} and found["step_waits"] == []
    gate = "geglu_tanh" if "gemma" in name else "swiglu"
    launched = {"_rms_norm_backward_kernel", f"_{gate}_backward_kernel", "_triton_rope", "liger_cross_entropy_kernel"}
    assert launched <= set(found["kernels"])
    assert_same_steps(found, on_the_cpu(project, monkeypatch, [*COMMON, *WITH_LIGER[name]]))


@pytest.mark.slow
def test_a_replayed_step_makes_few_calls_at_any_depth_and_never_waits(simulated):
    shallow, deep = (simulated[name] for name in DEEP)
    assert shallow["step_calls"][2:] == deep["step_calls"][2:] and max(deep["step_calls"][2:]) < 150
    assert deep["step_calls"][0] > 1000 and deep["step_waits"] == []


@pytest.mark.parametrize(
    ("fault", "lost", "words"),
    [
        ("a graph's tables are stale", "training_graphs", "chunked head"),
        ("a recording fails", None, "Recording a CUDA graph failed (CUDA error: operation failed"),
        ("a recording has no memory", None, "Out of memory: going on without CUDA graphs"),
        ("flash is wrong", "flash2", "FlashAttention does not suit this model or GPU: its result differs"),
        ("flash fails", None, "Attention by flash2 failed"),
        ("cudnn is wrong", "cudnn", "through FlashAttention or FlexAttention"),
        ("liger is wrong", "liger", "Liger's kernels do not suit this model or GPU: its scores differ"),
        ("liger fails", "liger", "Liger's kernels do not suit this model or GPU: it fails"),
    ],
)
@pytest.mark.slow
def test_a_path_that_fails_is_left_and_the_run_trains_the_same(simulated, fault, lost, words):
    found, sound = simulated[fault], simulated[FAULTS[fault]]
    assert was_said(found, words) and used(sound) - used(found) == {lost} - {None}
    tolerance = 2e-2 if FAULTS[fault] in IN_BF16 else 1e-4
    assert [line["loss"] for line in found["metrics"]] == pytest.approx(
        [x["loss"] for x in sound["metrics"]], tolerance
    )


@pytest.mark.slow
def test_fp8_that_is_wrong_is_an_error_since_it_was_asked_for(simulated):
    assert (
        "trainer.precision: fp8 does not suit this model or GPU: a kernel differs" in simulated["fp8 is wrong"]["error"]
    )


@pytest.mark.slow
def test_a_step_that_is_not_finite_is_found_a_step_late_and_nothing_of_it_is_kept(simulated, project):
    found = simulated["step 2 is not finite"]
    assert "Step 2: the loss is not finite" in found["error"] and len(found["step_calls"]) == 3
    assert found["changed_by_step"] == [True, False, False]
    lines = (project.folder / "runs/step 2 is not finite/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [0, 1]


@pytest.mark.slow
def test_the_winner_of_a_race_is_used_stored_for_a_resume_and_cached(simulated):
    raced, resumed, cached = (simulated[name] for name in ("raced", "resumed", "cached"))
    race = raced["state"]["race"]
    assert race["without"] == ["cudnn", "flash2"] and "flash2" not in used(raced)
    assert race["micro_batch_tokens"] == raced["state"]["memory"]["micro_batch_tokens"] == 128
    assert was_said(raced, "on this sm90: micro-batches of 128 tokens, without FlashAttention, cuDNN")
    for found in (resumed, cached):  # in which a race would fail
        assert used(found) == used(raced) and found["state"]["race"] == race
    assert_same_steps(resumed, cached["metrics"], tolerance=0)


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
def test_a_t4_gets_fp16_and_no_flex_attention_and_an_h100_no_cudnn_by_default(simulated):
    assert "Running on cuda in fp16: prefix tree, chunked head" in simulated["sm75"]["said"]
    assert was_said(
        simulated["sm90"], "bf16: prefix tree through cuDNN or FlashAttention or FlexAttention, chunked head"
    )
    for found in (simulated["sm75"], simulated["sm90"]):
        assert found["error"] is None and found["waits"] == []
        assert found["cudnn"] is False and found["allocator"] == "expandable_segments:True"


@pytest.mark.slow
def test_compiled_layers_and_larger_chunks_give_the_same_steps(simulated):
    found = simulated["compiled"]
    assert found["error"] is None and was_said(found, "chunked head, compiled, CUDA graphs")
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
    names = ["device", "flex_attention", "flash_attention", "cudnn_attention", "training_graphs", "cuda_graphs"]
    names += ["save_and_resume", "collectives"]
    command = [sys.executable, "-m", "ftcli", "doctor", "--json", *(f"--only={name}" for name in names)]
    done = subprocess.run(command, env=fake_cuda.environment(stub, gpus=1), capture_output=True, text=True)
    checks = json.loads(done.stdout)["checks"]
    assert [check["status"] for check in checks] == ["passed"] * len(names), checks


LENGTHS = [33, 300, 256, 1024, 4097, 777]
# The tiles go by the shared memory, and 86 has that of 89.
KERNELS = [(architecture, width) for architecture in (80, 89, 90) for width in (64, 128, 256)]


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
    cases |= {f"liger {number}": {"work": "liger", "architecture": number} for number in (80, 89, 90)}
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
@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_ligers_kernels_compile_and_fit_shared_memory(kernels, architecture):
    shared = kernels[f"liger {architecture}"]
    assert len(shared) == 10 and max(shared.values()) <= SHARED_MEMORY[architecture]


@pytest.mark.slow
@needs_triton
def test_sinks_and_chunks_compile(kernels):
    assert [kernel["tensor_cores"] for kernel in kernels["sinks"]] == [True, True]


@pytest.mark.slow
@needs_triton
def test_on_an_rtx_4090_our_tiles_fit_in_every_precision_and_torchs_own_do_not(kernels):
    assert all(kernel["shared"] <= SHARED_MEMORY[89] for kernel in kernels["fp16"] + kernels["fp32"])
    assert all(kernel["shared"] > SHARED_MEMORY[89] for kernel in kernels["fault"])
