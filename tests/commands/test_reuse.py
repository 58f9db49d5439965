"""Runs that take over the model of the run before them, as a sweep's trials do, equal runs that start afresh."""

import weakref
from collections import Counter

import pytest
import torch
from conftest import JUDGED
from toys import EOS, save_model, tiny_model

from ftcli.build import placing, policy, runner
from ftcli.build.reuse import Reusable
from ftcli.commands.train import train_on_rank
from ftcli.engines.ranks import Ranks
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training import reference
from ftcli.training.stopping import StopRequest
from tests.runs.test_resume import result

TRIALS = [
    ["optimizer.learning_rate=0.01"],
    ["optimizer={type: muon, learning_rate: 0.02}", "adapter.lora_plus=2"],
    ["adapter={r: 2, dora: true, modules_to_save: [norm]}"],
    ["adapter.r=3"],
]
KINDS = {
    "dpo": ["trainer.type=dpo", "data.completion=null", "data.chosen={chosen}"],
    "head": ["trainer.type=classify", "data.completion=null", "data.label=chosen"],
    "nf4": ["base_model.quantization=nf4"],
    "new-stop": ["base_model=./new-stop", "trainer.measure_drift=true"],
    "experts": ["base_model=./experts", "trainer.activation_checkpointing=true", "trainer.precision=bf16"],
}


@pytest.fixture
def project(project):
    project.write_rows(JUDGED)
    project.recipe["data"] = {"train": "rows.jsonl", "eval": 2, "prompt": "{prompt}", "completion": "{chosen}"}
    project.recipe |= {"adapter": {"r": 4}, "optimizer": {"learning_rate": 0.01}}
    project.save()
    return project


@pytest.fixture
def calls(monkeypatch):
    """Counts the loads, the self-checks and the batches that the reference scores."""
    calls = Counter()

    def counted(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.update([name]) or function(*given))

    counted(placing, "load_model")
    counted(runner, "verify")
    counted(reference, "summed_log_probs")
    return calls


def train(project, output, overrides, reusable=None):
    recipe = load_recipe(project.path, [*overrides, f"output_dir={output}"])
    train_on_rank(recipe, Request(), Ranks(torch.device("cpu")), StopRequest(), Observer(), reusable)
    configs = {path.name: path.read_text() for path in (project.folder / output).glob("model/*config.json")}
    return result(project, output), {name: sorted(text.replace(",", "").split()) for name, text in configs.items()}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", KINDS)
def test_trials_load_once_check_once_for_each_adapter_and_equal_fresh_runs(project, calls, kind):
    save_model(tiny_model(eos_token_id=EOS, tie_word_embeddings=True), project.folder / "new-stop")
    save_model(tiny_model("qwen3_moe"), project.folder / "experts")
    trials = [[*KINDS[kind], *trial] for trial in TRIALS]
    reusable = Reusable()
    reused = [train(project, f"trial-{number}", trial, reusable) for number, trial in enumerate(trials)]
    assert calls == Counter(load_model=1, verify=3, summed_log_probs=2 * 4 * (kind == "dpo"))  # DoRA rounds otherwise
    assert reused[1:] == [train(project, f"fresh-{number}", trial) for number, trial in enumerate(trials[1:])]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("change", ["weights", "adapter=null", "trainer.seed=1", "trainer.precision=bf16", "compact"])
def test_a_run_that_differs_otherwise_loads_again_once_the_old_model_is_freed(project, calls, change, monkeypatch):
    save_model(tiny_model(), project.folder / "base")
    settings = ["base_model=./base", *KINDS["dpo"]]
    if change == "compact":
        settings += ["adapter=null", "trainer.precision=bf16", "optimizer.compact=true"]
        change = "optimizer.learning_rate=0.02"
    weights = []
    build, load = policy.build_policy, placing.load_model

    def building(model, *more):
        weights.append(weakref.ref(next(model.parameters())))
        return build(model, *more)

    def loading(*given):
        assert not any(weight() is not None for weight in weights)
        return load(*given)

    monkeypatch.setattr(policy, "build_policy", building)
    monkeypatch.setattr(placing, "load_model", loading)
    reusable = Reusable()
    train(project, "first", settings, reusable)
    if change == "weights":
        save_model(tiny_model(initializer_range=0.3), project.folder / "base")
    else:
        settings.append(change)
    second = train(project, "second", settings, reusable)
    assert calls["load_model"] == 2
    reusable.release_weights()
    assert second == train(project, "fresh", settings)
