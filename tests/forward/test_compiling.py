"""Compiled layers and steps of decoding. Most tests stop short of generating code; one runs Inductor's on the CPU."""

import copy
import math
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from conftest import JUDGED
from functorch.compile import make_boxed_func
from packed_checkpoints import FP8, fp8, packed_and_twin
from scoring import scorer_of, switch_on
from torch._dynamo.backends.common import aot_autograd
from toys import example, tiny_model

from ftcli.build.runner import describe
from ftcli.data.packing import tree_batch
from ftcli.forward import activation_memory
from ftcli.forward import compile as compiler
from ftcli.forward.compile import compile_layers
from ftcli.forward.fused import fp8 as fp8_products
from ftcli.forward.fused import liger
from ftcli.forward.fused import lora as fused_lora
from ftcli.forward.fused.layers import fuse_layers
from ftcli.forward.optimizations import FORWARD_OPTIMIZATIONS
from ftcli.forward.probe import Probe
from ftcli.forward.scorer import Scorer
from ftcli.forward.verify import RunFacts, verify
from ftcli.generation import decoder
from ftcli.generation.kv_cache import StepSize
from ftcli.memory import plan
from ftcli.model.structure import checkpoint_activations
from tests.forward.test_families import assert_matches_stock, checked, with_lora
from tests.sampling.test_sampler import PROMPTS, ids_of, runner_of, sample

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()
    compiler._compiled.cache_clear()


@pytest.fixture
def graphs(monkeypatch):
    """Each one that is compiled, forward or backward. They run as they were traced."""
    made, own = [], torch.compile

    def keep(graph, _):
        made.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep)
    monkeypatch.setattr(torch, "compile", lambda function, options, **more: own(function, backend=backend, **more))
    return made


def compiled(model):
    return checked(model, allows_compiling=True)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "lfm2", "bloom"])
def test_compiled_layers_give_the_stock_gradients(graphs, family):
    (model := with_lora(tiny_model(family))).set_attn_implementation("eager")
    stock = copy.deepcopy(model)
    checkpoint_activations(model)
    scorer, report = compiled(model)
    assert "compile" in report.enabled and graphs, report
    assert_matches_stock(scorer.train(), stock)


def with_patched_modules(family, layers, patch):
    """A compiled Scorer in which a feature has replaced forward passes. Liger's kernels stay off, as when compiled."""
    kinds = {"layer_types": ["conv", "full_attention"] * (layers // 2)} if family == "lfm2" else {}
    model = with_lora(tiny_model(family, num_hidden_layers=layers, **kinds))
    scorer = scorer_of(model, more=["chunked_head", "compile"]).train()
    if patch == "tiled":
        activation_memory.tile(activation_memory.dense_mlps(model), scorer.device)
    fuse_layers(model)
    liger.use_kernels(model.modules(), lambda: False)
    if patch == "fp8":
        fp8_products.use_products(model, lambda: False)
    compile_layers(model, scorer.optimizations.compiler, scorer.optimizations.last_layer)
    return scorer


@pytest.mark.parametrize(
    ("family", "patch"), [("llama", "fp8"), ("llama", "tiled"), ("qwen3_moe", None), ("lfm2", None)]
)
def test_neither_more_layers_nor_other_lengths_compile_more(graphs, monkeypatch, family, patch):
    monkeypatch.setattr(fp8_products, "NARROWEST", 16)
    counts = []
    for layers, lengths in ((4, [9]), (6, [7, 32, 300])):
        scorer = with_patched_modules(family, layers, patch)
        for length in lengths:
            scorer(tree_batch([example([4] * length), example([5, 6, 7])])).log_probs.sum().backward()
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_without_dropout_the_check_compiles_the_graphs_that_training_and_its_replay_use(graphs, dropout):
    scorer = Scorer(with_lora(tiny_model(attention_dropout=dropout)), torch.device("cpu"), torch.float32)
    facts = RunFacts(scorer.config, allows_compiling=True)
    assert "compile" in verify(Probe(scorer, list(range(10, 34))), facts, FORWARD_OPTIMIZATIONS).enabled
    count = len(graphs)
    with compiler.without_autocast_cache():
        scorer.train()(tree_batch([example([4] * 9), example([5, 6, 7])])).log_probs.sum().backward()
    assert (len(graphs) == count) == (not dropout)


def test_in_decoding_all_layers_share_one_graph_for_every_size(graphs, monkeypatch):
    monkeypatch.setattr(decoder, "SMALLEST_STEP", StepSize(2, 16, 4))
    expected = ids_of(sample(runner_of(tiny_model("qwen3"))))
    scorer = (runner := runner_of(tiny_model("qwen3"))).scorer
    compile_layers(scorer.model, scorer.optimizations.compiler, scorer.optimizations.last_layer)
    switch_on(scorer, "compile", "compiled_decoding")
    assert ids_of(sample(runner)) == expected and len(graphs) == 1


def test_a_whole_step_of_decoding_has_no_graph_break(monkeypatch):
    scorer, _ = checked(with_lora(tiny_model("gemma2")))
    whole = torch.compile(decoder._step, backend="eager", fullgraph=True)
    expected = ids_of(sample(runner := runner_of(scorer.stock_model()), 1, PROMPTS[:2], stops=()))
    monkeypatch.setattr(fused_lora, "MERGED_AT_MOST", 0)
    monkeypatch.setattr(decoder, "_step", whole)
    switch_on(runner.scorer, "compiled_decoding")  # for its sizes
    assert ids_of(sample(runner, 1, PROMPTS[:2], stops=())) == expected


def test_packed_weights_compile_and_stay_packed_for_the_backward_pass(project, graphs):
    packed_and_twin(tiny_model(), fp8((24, 24)), FP8, project.folder)
    project.recipe |= {"base_model": "packed", "adapter": {"r": 2}, "optimizer": {"type": "sgd", "learning_rate": 0.1}}
    project.run("train", "base_model=twin", "output_dir=plain")
    assert "chunked head, compiled" in project.run("train", "engine.compile=true").stderr
    found, expected = ([line["loss"] for line in project.metrics(output=project.folder / n)] for n in ("run", "plain"))
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_inductors_code_takes_the_same_steps_on_a_quantised_model(project, monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("FTCLI_CACHE", str(tmp_path / "kept"))
    project.recipe["data"].pop("eval", None)
    settings = ["adapter.r=2", "base_model.quantization=nf4", "optimizer={type: sgd, learning_rate: 0.1}"]
    project.run("train", *settings, "output_dir=plain")
    assert "chunked head, compiled" in project.run("train", *settings, "engine.compile=true").stderr
    for key in ("loss", "grad_norm"):
        found, expected = ([line[key] for line in project.metrics(output=project.folder / n)] for n in ("run", "plain"))
        assert found == pytest.approx(expected, 1e-5)
    assert project.state()["compiled"] and list((tmp_path / "kept/kernels").rglob("*.so"))


def test_the_reference_and_evaluation_run_compiled_too(project, graphs):
    project.write_rows(JUDGED)
    project.recipe |= {"data": {"train": "rows.jsonl", "eval": 2}, "adapter": {"r": 2}}
    said = project.run("train", "trainer={type: dpo, max_steps: 2, precision: bf16}", "engine.compile=true").stderr
    assert "compiled" in said and "Compiling failed" not in said
    assert project.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)


def test_a_wrong_compiler_is_left_or_is_an_error_if_it_was_asked_for(project, monkeypatch):
    def wrong(function, **_):
        return lambda *given, **named: torch.utils._pytree.tree_map(lambda x: x * 1.01, function(*given, **named))

    monkeypatch.setattr(torch, "compile", wrong)
    scorer, report = compiled(tiny_model())
    assert "compiling does not suit this model or machine: its scores differ" in describe(report)
    assert_matches_stock(scorer, tiny_model())
    assert "engine.compile: compiling does not suit" in project.run("train", "engine.compile=true", status=1).stderr
    assert "zero_stage 3" in project.run("validate", "engine={type: deepspeed, compile: true}", status=2).stderr


@pytest.mark.parametrize("fails_at", [1, 2, 3])
def test_a_compiler_that_fails_later_is_left_with_a_warning(monkeypatch, fails_at):
    """In the first layer, in the second, and in the head."""
    calls = []

    def failing(function, *given, **named):
        calls.append(None)
        assert len(calls) != fails_at or not scorer, "No valid triton configs"
        return function(*given, **named)

    monkeypatch.setattr(torch, "compile", lambda function, **_: partial(failing, function))
    checkpoint_activations(model := tiny_model())
    scorer = None
    scorer, _ = compiled(model)
    said, calls = [], []
    scorer.optimizations._warn = said.append
    assert_matches_stock(scorer.train(), tiny_model())
    assert (
        len(said) == 1
        and "Compiling failed (No valid triton configs" in said[0]
        and "compile" not in scorer.optimizations
    )


def test_auto_compiles_a_long_run_on_a_gpu_and_a_resumed_run_keeps_its_choice(project, monkeypatch):
    plans, choose = [], plan.Plan.with_compiling_chosen
    monkeypatch.setattr(plan.Plan, "with_compiling_chosen", lambda *given: plans.append(given) or choose(*given))
    for steps in (2, 3):
        project.run("train", f"trainer.max_steps={steps}", "optimizer={schedule: constant, warmup: 0}")
    assert [earlier for _, earlier in plans] == [None, False] and not project.state()["compiled"]

    def chosen(kind, earlier, least, **engine):
        monkeypatch.setattr(plan, "_REPAYS_COMPILING", least)
        on_device = replace(plans[0][0], devices=replace(plans[0][0].devices, kind=kind))
        return choose(on_device.changed("engine", **engine), earlier).recipe.engine.compile

    assert chosen("cuda", None, 1e3) and chosen("cuda", True, 1e9) and chosen("cpu", None, 1e9, compile=True)
    assert not any([chosen("cuda", None, 1e9), chosen("cuda", False, 1e3), chosen("cpu", None, 1e3)])
    assert not chosen("cuda", None, 1e3, attention="sdpa")
