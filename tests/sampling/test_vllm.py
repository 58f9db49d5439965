"""Sampling through vLLM's protocol, with a stand-in for the server; and our requests against vLLM's own source."""

import ast
import json
import os
import re
import sys
import threading
import zipfile
from pathlib import Path

import agents
import numpy as np
import psutil
import pytest
import torch
import vllm_stand_in
from conftest import REWARDS, ftcli
from peft import LoraConfig
from safetensors.torch import load_file
from stand_in import stand_in
from toys import assert_same_tensors, save_model, tiny_model
from vllm_stand_in import Vllm

from ftcli.errors import RunError
from ftcli.generation import vllm_client
from ftcli.generation.sampler import TokenSampler
from ftcli.generation.vllm import Reading, WeightCheck
from ftcli.generation.vllm_process import server_command
from ftcli.recipe.models import BaseModel
from ftcli.recipe.sampling import TrainingSampling
from tests.trainers.test_sampling_runs import samples

LORA = ["adapter.r=2"]
OWN = ["trainer.sampling.engine=ftcli", "trainer.sampling.url=null", "output_dir=own"]


@pytest.fixture
def grpo(project):
    (project.folder / "rewards.py").write_text(REWARDS)
    project.recipe["optimizer"] = {"type": "sgd", "learning_rate": 0.1, "warmup": 0, "schedule": "constant"}
    project.recipe["trainer"] |= {"type": "grpo", "rewards": ["rewards.py:even"], "group_size": 3, "batch_size": 2}
    project.recipe["trainer"] |= {"max_steps": 3, "sampling": {"max_new_tokens": 5, "engine": "vllm"}}


@pytest.fixture
def server(project, grpo):
    with stand_in(vllm := Vllm(project.recipe["base_model"])) as url:
        project.recipe["trainer"]["sampling"]["url"] = f"{url}/v1"
        yield vllm


def failure(project, *overrides, status=1):
    return " ".join(project.run("train", *overrides, status=status).stderr.split())


def checkpoints(project):
    return [path.name for path in project.output.glob("checkpoints/*")]


def step_of(request):
    """The step that a request for a sample belongs to. 0 stands for an evaluation."""
    seeds = ((0, step, row, number) for step in range(7) for row in range(11) for number in range(3))
    return next((seed[1] for seed in seeds if vllm_client.server_seed(seed) == (request or {}).get("seed")), None)


def assert_as_our_own_sampler(project, server, *overrides):
    """Our sampler is made to choose the server's tokens. It still computes their probabilities."""
    add = TokenSampler.add

    def following(self, prompt):
        add(self, prompt)
        drawn = (server.drawn[vllm_client.server_seed(seed)] for seed in prompt.seeds)
        self.told = [
            *vars(self).get("told", ()),
            *(ids.pop(0) if ids and not self._params.forced else [] for ids in drawn),
        ]

    def choose(self, cumulative, rows):
        return torch.tensor([(self.told[row] or [0] * 9)[self._drawn[row]] for row in rows])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TokenSampler, "add", following)
        patch.setattr(TokenSampler, "_invert", choose)
        project.run("train", *overrides, *OWN, "trainer.measure_drift=false")
    assert samples(project) == samples(project, "own")
    for ours, theirs in zip(project.metrics(), project.metrics(output=project.folder / "own"), strict=True):
        assert [ours[key] for key in ("loss", "grad_norm")] == pytest.approx(
            [theirs[key] for key in ("loss", "grad_norm")], rel=1e-4, abs=1e-5
        )
        assert max(ours.get("sampler_gap", 0), ours.get("server_gap", 0)) < 1e-5
    assert_same_tensors(*(load_file(next(project.folder.glob(f"{run}/model/*.safetensors"))) for run in ("run", "own")))


@pytest.mark.parametrize(
    "overrides",
    [
        [*LORA, "trainer.sampling.temperature=0.7", "trainer.sampling.top_k=50", "data.eval=2", "trainer.eval_every=2"],
        ["trainer.loss=score_centering", "trainer.correction=none", "trainer.sampling.top_k=5"],
        [*LORA, "trainer.updates=2", "trainer.max_steps=4", "trainer.beta=0.1"],
        ["trainer.resample=2", "trainer.sampling.max_new_tokens=1"],
        ["trainer={type: gkd, teacher: teacher, max_steps: 5, batch_size: 2, precision: fp32}", "SAMPLING"],
    ],
)
@pytest.mark.slow_after(1)
def test_the_same_samples_give_the_same_update_as_our_own_sampler(project, server, overrides):
    save_model(tiny_model("qwen3"), project.folder / "teacher")
    sampling = f"trainer.sampling={json.dumps(project.recipe['trainer']['sampling'])}"
    overrides = [sampling if one == "SAMPLING" else one for one in overrides]
    project.run("train", *overrides)
    assert list(server.models) == ["base"] and not server.is_paused
    assert_as_our_own_sampler(project, server, *overrides)


@pytest.mark.slow
def test_and_so_do_an_agents(project):
    agents.set_up(project, "Talker")
    with stand_in(server := Vllm(project.recipe["base_model"])) as url:
        project.recipe["trainer"]["sampling"] |= {"engine": "vllm", "url": url}
        project.run("train", "trainer.max_steps=3")
    assert_as_our_own_sampler(project, server, "trainer.max_steps=3")
    assert project.metrics()[0]["turns"] > 2
    ftcli("evaluate", "run", "--data", "rows.jsonl", "--limit", "2")  # with no server


@pytest.mark.parametrize("overrides", [LORA, []])
@pytest.mark.slow_after(1)
def test_stale_weights_are_caught_before_a_sample_is_drawn_from_them(project, server, overrides):
    def stale(path, request):
        if "step-2" not in str(request):
            return None
        if "lora_name" in request:
            server.models[request["lora_name"]] = list(server.models.values())[-1]
        return 200, b"Success"

    server.fault = stale
    said = failure(project, *overrides, "optimizer.learning_rate=1e-3")
    assert "answers with the weights of step 1, and was sent those of step 2" in said
    assert checkpoints(project) == ["step-2"] and sum("seed" in (one or ()) for _, _, one in server.requests) == 12


def test_another_model_and_raw_log_probabilities_are_refused(project, server):
    server.folder = save_model(tiny_model("qwen3"), project.folder / "other")
    assert "has another model" in failure(project, *LORA)
    server.is_raw = server.is_paused = True  # as a run that was killed may leave it
    assert "--logprobs-mode processed_logprobs" in failure(project, "trainer.sampling.temperature=0.5", "--overwrite")


@pytest.mark.slow
def test_a_server_that_is_restarted_with_the_base_weights_while_it_samples_is_caught(project, server):
    first = server.models["base"]
    server.fault = lambda path, request: step_of(request) == 3 and server.models.update(base=first)
    assert "answers with the weights of step 0" in failure(project) and len(project.metrics()) == 2


@pytest.mark.parametrize(("overrides", "words"), [([], "has more embeddings"), (LORA, "the embeddings of new")])
@pytest.mark.slow
def test_new_tokens_are_refused(project, server, overrides, words):
    full = save_model(tiny_model(vocab_size=len(agents.TOKENIZER)), project.folder / "full")
    keys = [f"base_model={full}", "preprocessing.new_special_tokens=[parcel]"]
    assert words in failure(project, *keys, *overrides, status=2)


def test_in_half_precision_noise_is_no_fault_and_a_server_that_never_moves_is():
    random = np.random.RandomState(0)

    def noisy():
        return -3 + 0.03 * random.randn(25)

    check, stuck = WeightCheck(is_policy_fp32=False), noisy()
    assert not any(check.fault(Reading(step, noisy(), noisy())) for step in range(2000))
    check = WeightCheck(is_policy_fp32=False)
    faults = [check.fault(Reading(step, noisy(), stuck)) for step in range(3)]
    assert faults == [None, None, "answers with the weights of step 0, and was sent those of step 2"]


FAULTS = {
    "too few": (lambda: (200, {"choices": []}), "it gave 0 samples"),
    "hangs": (lambda: threading.Event().wait(1.5) or (500, b""), "sent nothing for 1 seconds"),
    "dies": (lambda: (500, {"error": "EngineCore is dead"}), "EngineCore is dead"),
    "aborts": (lambda: (200, {"choices": [{"token_ids": [9], "logprobs": {"token_logprobs": [-1]}}]}), "did not end"),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow_after(1)
def test_a_faulty_server_is_tried_again_and_then_ends_the_run_with_a_checkpoint(project, server, name):
    """One sample fails twice in step 1, and always in step 2."""
    left = {vllm_client.server_seed((0, 1, 0, 0)): 2, vllm_client.server_seed((0, 2, 2, 0)): 99}

    def fault(path, request):
        if left.get(seed := (request or {}).get("seed")):
            left[seed] -= 1
            return FAULTS[name][0]()
        return None

    server.fault = fault
    project.recipe["data"]["shuffle"] = False
    said = failure(project, *["trainer.sampling.timeout=1"] * (name == "hangs"))
    assert "tried 6 times" in said and FAULTS[name][1] in said and list(left.values()) == [0, 93]
    assert checkpoints(project) == ["step-1"]
    left.clear()
    project.run("train")
    assert_as_our_own_sampler(project, server)


def test_a_lost_answer_repeats_an_unloading_and_never_a_loading_of_weights():
    paths = []

    def answer(method, path, headers, body):
        paths.append(path.partition("?")[0])
        if path == "/collective_rpc" or len(paths) == 1:
            return None
        return (404, {"message": "No such adapter."}) if "unload" in path else (200, b"")

    with stand_in(answer) as url:
        client = vllm_client.VllmClient(url, timeout=10)
        client.unload_adapter("step-1")
        with pytest.raises(RunError, match="/collective_rpc, dropped the connection"):
            client.reload_weights(Path("weights"))
    assert paths == [*["/v1/unload_lora_adapter"] * 2, "/pause", "/collective_rpc", "/resume"]


def test_the_servers_experts_are_replayed_and_a_server_that_gives_none_is_refused(project, grpo):
    project.recipe["base_model"] = str(save_model(tiny_model("mixtral"), project.folder / "mixture"))
    with stand_in(server := Vllm(project.recipe["base_model"])) as url:
        project.recipe["trainer"]["sampling"]["url"] = url
        project.recipe["trainer"] |= {"replay_routing": True, "max_steps": 1}
        assert "--enable-return-routed-experts" in failure(project)
        server.gives_routes = True
        project.run("train", "--overwrite")
    assert project.metrics()[0]["grad_norm"] > 0
    assert_as_our_own_sampler(project, server)


@pytest.mark.slow
def test_ahead_samples_are_at_most_that_many_updates_stale_and_keep_their_adapter(project, server, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    keys = ["trainer.sampling.ahead=2", "trainer.sampling.api_key_variable=KEY", "data.eval=2"]
    project.run("train", *LORA, "trainer.max_steps=6", *keys)
    asked = [one for _, _, one in server.requests if "seed" in (one or ())]
    versions = {(step_of(one), int(one["model"].rpartition("-")[2])) for one in asked}
    assert {version for step, version in versions if not step} == {0, 6}
    assert max(step - 1 - version for step, version in versions) == 2 and list(server.models) == ["base"]
    assert [line["staleness"] for line in project.metrics()] == [0, 1, 2, 2, 2, 2]
    assert [line["sampler_gap"] > 1e-4 for line in project.metrics()] == [False] + [True] * 5
    assert server.key == "Bearer secret"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "vllm needs url or gpus"),
        (["trainer.sampling={url: 'http://127.0.0.1:1'}"], "url: has no effect unless engine is vllm"),
        (["trainer.sampling.gpus=[1]", "adapter.dora=true"], "an adapter that vLLM does not take"),
        (
            ["trainer.sampling.gpus=[1]", "trainer.sampling.ahead=true", "trainer.updates=3"],
            "cannot be used with trainer.updates above 1",
        ),
        (["trainer.sampling.gpus=[1]"], "needs the vllm command"),
        (["trainer.sampling.url=http://127.0.0.1:1", "adapter.target_modules=[lm_head]"], "on the embedding or head"),
        (["trainer.sampling.gpus=[1]", "trainer.sampling.temperature=3"], "outside what vLLM takes"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, grpo, overrides, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert words in failure(project, *overrides, status=2)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Puts the stand-in on PATH as vllm, and returns the file in which it says how it was started."""
    (program := tmp_path / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{vllm_stand_in.__file__}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_REPORT", str(tmp_path / "started.json"))
    return tmp_path / "started.json"


@pytest.mark.slow
def test_a_server_is_started_on_the_named_gpus_and_ended_and_its_last_words_are_given(project, grpo, installed):
    project.recipe["trainer"]["sampling"]["gpus"] = [2, 3]
    assert "vLLM did not start: error: unrecognized" in failure(project, "trainer.sampling.server_arguments=[--wrong]")
    said = failure(project, "adapter.r=9", "trainer.sampling.server_arguments=[--die]")
    assert "vLLM has ended: CUDA error" in said and checkpoints(project) == ["step-2"]
    project.run("train", "adapter.r=9")
    started = json.loads(installed.read_text())
    assert not psutil.pid_exists(started["pid"]) and len(project.metrics()) == 3
    for words in ("--tensor-parallel-size 2", "--max-lora-rank 16", "--host 127.0.0.1", "--dtype float32"):
        assert words in " ".join(started["arguments"])
    assert [started["environment"][name] for name in ("CUDA_VISIBLE_DEVICES", "VLLM_NO_USAGE_STATS")] == ["2,3", "1"]


@pytest.mark.slow
def test_doctor_runs_the_vllm_that_is_on_path(installed):
    (check,) = json.loads(ftcli("doctor", "--only", "vllm_full", "--json").stdout)["checks"]
    assert check["status"] == "passed" and "--enforce-eager" in installed.read_text()


@pytest.mark.slow
def test_every_route_field_flag_and_variable_is_in_vllms_source(project, server):
    if not (wheel := next(Path(sys.prefix).glob("vllm/vllm-*.whl"), None)):
        pytest.skip("`make servers` downloads vLLM's source")
    with zipfile.ZipFile(wheel) as archive:
        parts = ("entrypoints/", "engine/arg_utils", "envs.py", "v1/worker/gpu_worker")
        names = [name for name in archive.namelist() if name.endswith(".py") and name[5:].startswith(parts)]
        source = "\n".join(archive.read(name).decode() for name in names)

    def fields(model):
        tree = ast.parse(re.search(rf"^class {model}\(.*?(?=^\S|\Z)", source, re.DOTALL | re.MULTILINE)[0])
        return {
            one.target.id: ast.unparse(one.annotation) for one in tree.body[0].body if isinstance(one, ast.AnnAssign)
        }

    for overrides in (LORA, []):
        project.run("train", "--overwrite", *overrides)
    models = {
        "/v1/completions": "CompletionRequest",
        "/v1/load_lora_adapter": "LoadLoRAAdapterRequest",
        "/v1/unload_lora_adapter": "UnloadLoRAAdapterRequest",
    }
    latest = {(method, path, *(request or ())): request for method, path, request in server.requests}
    for (method, path, *_), request in latest.items():
        route = path.partition("?")[0]
        assert re.search(rf'@router.{method.lower()}\(\s*"{route}"', source), path
        for name, value in request.items() if path in models else ():
            taken = fields(models[path])[name].replace("StopTokenIdsParam", "list").replace("float", "float int")
            assert type(value).__name__ in taken, name
    assert len({path for _, path, *_ in latest}) == 7
    assert {"token_ids", "logprobs", "prompt_logprobs"} <= fields("CompletionResponseChoice").keys()
    assert re.search(r"def reload_weights\([^)]*weights_path: str", source)
    model = BaseModel(name="a/b", revision="main", trust_remote_code=True)
    adapter = LoraConfig(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    command = server_command(model, TrainingSampling(gpus=[1]), "float32", 9, adapter)
    assert "--enable-mixed-moe-lora-format" in command
    for flag in re.findall(r"--[\w-]+", " ".join(command)):
        assert f'"{flag}"' in source
    for name in re.findall(r"VLLM_\w+", Path(vllm_client.__file__).with_name("vllm_process.py").read_text()):
        assert f'"{name}":' in source
