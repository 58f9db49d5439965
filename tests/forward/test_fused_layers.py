"""What is spared for speed and memory is really spared. test_families.py shows that it changes no result."""

import copy
import math
import platform
import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from toys import (
    VOCABULARY,
    assert_same_tensors,
    example,
    gradients,
    save_model,
    tiny_config,
    tiny_model,
    uneven_examples,
)
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from ftcli.build import runner as runner_builder
from ftcli.build.runner import describe
from ftcli.data.packing import tree_batch
from ftcli.forward.compile import Compiler
from ftcli.forward.fused import layers as fused_layers
from ftcli.forward.fused import lora as fused_lora
from ftcli.forward.fused import recognition
from ftcli.forward.head import chunks
from ftcli.forward.head import logits as head
from ftcli.forward.scorer import Scorer
from tests.forward.test_families import assert_matches_stock, checked, with_lora
from tests.memory.test_memory import WIDE, kept_by_autograd


def changed(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module)}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"mlp", "input_layernorm", "post_attention_layernorm", "norm"}),
        ("qwen3", {"mlp", "input_layernorm", "post_attention_layernorm", "norm", "q_norm", "k_norm"}),
        ("olmo2", {"mlp"}),  # its norm rounds after the weight
        ("gemma2", set()),
    ],
)
def test_only_layers_that_compute_the_very_same_are_replaced(family, expected):
    assert changed(checked(tiny_model(family))[0].model) == expected


def test_a_layer_is_known_by_its_results_and_not_by_its_code():
    class Rewritten(LlamaMLP):
        limit = math.inf

        def forward(self, hidden):
            gate = self.gate_proj(hidden).clamp(max=self.limit)
            return self.down_proj(self.up_proj(hidden) * torch.nn.functional.silu(gate))

    with torch.device("meta"):
        mlp = Rewritten(tiny_config())
        assert recognition.is_silu_mlp(mlp) and recognition.is_rms_norm(LlamaRMSNorm(8))
        assert not recognition.is_silu_mlp(LlamaMLP(tiny_config(hidden_act="gelu")))
    mlp.limit = 7
    assert not recognition.is_silu_mlp(mlp)


def test_a_wrong_stand_in_is_caught_and_undone(monkeypatch):
    monkeypatch.setattr(fused_layers, "_norm", lambda norm, hidden: 1.01 * LlamaRMSNorm.forward(norm, hidden))
    scorer, report = checked(tiny_model())
    assert "fused layers do not suit" in describe(report) and not changed(scorer.model)
    assert_matches_stock(scorer, tiny_model())


def test_they_are_still_in_place_when_a_run_trains(project, monkeypatch):
    """transformers' Hub kernels, if allowed, replace norms at each change of mode."""
    engines, make = [], runner_builder.build_engine
    monkeypatch.setattr(runner_builder, "build_engine", lambda *given: engines.append(make(*given)) or engines[0])
    project.run("train", "adapter.r=2", "trainer.max_steps=1")
    assert changed(engines[0].scorer.train()) >= {"mlp", "norm", "q_proj", "down_proj"}


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_the_norm_with_uneven_weights_in_either_type(stored, given):
    torch.manual_seed(0)
    stock = LlamaRMSNorm(32, eps=0.1).to(stored)
    torch.nn.init.normal_(stock.weight)
    fused_layers.fuse_layers(ours := copy.deepcopy(stock))
    x, upstream, results = torch.randn(2, 3, 5, 32).to(given).requires_grad_(), torch.randn(2, 3, 5, 32), []
    for norm in (ours, stock):
        y = norm(x)
        results.append([y, *torch.autograd.grad(y, [x, norm.weight], upstream.to(y))])
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert_same_tensors(
            {0: found.float()}, {0: expected.float()}, 1e-6 if stored == given == torch.float32 else 1e-2
        )


def test_lora_with_dropout_is_pefts():
    stock, ids = with_lora(tiny_model(), dropout=0.3, rslora=True).train(), torch.arange(4, 24).view(2, 10)
    fused_layers.fuse_layers(ours := copy.deepcopy(stock))
    for model in (ours, stock):
        torch.manual_seed(1)
        model(ids, labels=ids).loss.backward()
    assert_same_tensors(gradients(ours), gradients(stock))


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.9), (torch.bfloat16, 0.75)])
def test_less_is_kept_for_the_backward_pass(dtype, share):
    model, batch = with_lora(tiny_model(**WIDE).to(dtype)), tree_batch([example(list(range(4, 300)))])
    plain = Scorer(copy.deepcopy(model), torch.device("cpu"), dtype)
    scorer, report = checked(model, dtype)
    plain.optimizations.use(report.enabled - {"last_layer"})
    assert kept_by_autograd(scorer, batch) < share * kept_by_autograd(plain, batch)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_logits_are_made_again_only_for_a_trained_head_under_a_loss_that_is_no_sum(trains, summed, monkeypatch):
    """One product for the logits and one for the gradient; a head that trains needs one for its own."""
    monkeypatch.setattr(chunks, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunks, "CHUNK_ROWS_AT_LEAST", 7)
    monkeypatch.setattr(chunks, "CACHED_LOGITS", 3 * VOCABULARY)
    monkeypatch.setattr(chunks, "_FORKS_WORTH_A_COPY", 1)
    targets, layer = tree_batch(uneven_examples()).targets, torch.nn.Linear(32, VOCABULARY).requires_grad_(trains)
    pairs = len(set(zip(targets.source, targets.ids, strict=True)))
    products = head_products(layer, targets, summed)
    assert pairs < len(targets.ids) and products == (2 if not trains else 3 if summed else 4) * pairs


@pytest.mark.parametrize("trains", [False, True])
def test_the_row_of_a_fork_is_made_once(trains):
    targets = tree_batch([example([4, 5, label, 9], skip=2) for label in range(10, 30)]).targets
    layer = torch.nn.Linear(32, VOCABULARY).requires_grad_(trains)
    assert head_products(layer, targets, summed=True) == (2 + trains) * (1 + 20)


def head_products(layer, targets, summed):
    """How many rows were multiplied by the head's matrix, for a loss and gradients that are seen to be right."""
    hidden = torch.randn(targets.source.max() + 1, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    weights = torch.from_numpy(targets.weights)
    wanted = [hidden, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    with FlopCounterMode(display=False) as counter:
        given = head.chunked_head(layer, None, hidden[targets.distinct.source]), chunks.Readout(), targets, Compiler()
        found = chunks.weighted_sums(*given)[0] if summed else (weights * chunks.each_score(*given)[0]).sum()
        (0.3 * found).backward()
    expected = (weights * layer(hidden).log_softmax(-1)[targets.source, targets.ids]).sum()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close([one.grad for one in wanted], list(torch.autograd.grad(0.3 * expected, wanted)))
    return counter.get_total_flops() / (2 * 32 * VOCABULARY)


@pytest.mark.parametrize(("family", "dropout", "groups"), [("llama", 0, [3, 2]), ("phi", 0, [3]), ("llama", 0.1, [])])
def test_adapters_with_one_input_share_their_first_product(family, dropout, groups):
    scorer, _ = checked(with_lora(tiny_model(family, num_hidden_layers=1), dropout=dropout))
    found = [layer.ftcli_group for layer in scorer.model.modules() if hasattr(layer, "ftcli_group")]
    assert [len(group.layers) for group, place in found if place == 1] == groups


def test_the_last_layers_mlp_is_given_only_the_tokens_that_are_read():
    scorer, _ = checked(with_lora(tiny_model()))
    rows = []
    for layer in scorer.model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[1]))
    scorer(tree_batch([example(list(range(4, 44)), skip=33)]))
    assert rows == [40, 7]


def test_the_budget_grows_until_a_long_shared_prompt_is_computed_once(project):
    project.recipe["base_model"] = str(save_model(tiny_model(max_position_embeddings=4096), project.folder / "base"))
    project.recipe["data"]["system"] = "xq" * 1200
    project.run("train", "trainer.max_steps=1")
    assert 2400 < project.metrics()[0]["computed_tokens"] < 2600


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("environment", "is_kept"), [({}, True), ({"MALLOC_ARENA_MAX": "2"}, False)])
def test_freed_memory_stays_unless_the_allocator_is_set_up_already(environment, is_kept):
    program = (
        "from ftcli.memory.heap import *; keep_freed_memory(); b'1' * 10**8; print(open('/proc/self/statm').read())"
    )
    pages = int(subprocess.check_output([sys.executable, "-c", program], env=environment).split()[1])
    assert (pages * resource.getpagesize() > 1e8) == is_kept


@pytest.mark.parametrize(("recomputes", "expected"), [(False, "keep_freed_memory"), (True, "return_freed_memory")])
def test_under_activation_checkpointing_freed_memory_goes_back(project, monkeypatch, recomputes, expected):
    called = []
    for name in ("keep_freed_memory", "return_freed_memory"):
        monkeypatch.setattr(f"ftcli.commands.train.{name}", lambda name=name: called.append(name))
    project.run("train", "trainer.max_steps=1", f"trainer.activation_checkpointing={recomputes}")
    assert called == [expected]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wrong_backward_pass_is_caught_though_every_score_is_right(project, monkeypatch, precision):
    backward = fused_layers._Gate.backward
    monkeypatch.setattr(fused_layers._Gate, "backward", lambda context, dy: backward(context, dy)[::-1])
    said = project.run("train", "adapter.r=2", "trainer.max_steps=1", f"trainer.precision={precision}").stderr
    assert "the fused layers do not suit this model: its gradients differ" in said


def test_a_fault_that_a_new_adapters_zeros_would_hide_is_caught_and_the_zeros_are_put_back(project, monkeypatch):
    monkeypatch.setattr(fused_lora, "forward", lambda layer, inputs: layer.base_layer(inputs))
    said = project.run("train", "adapter.r=2", "trainer.max_steps=1", "optimizer.learning_rate=0").stderr
    assert "the fused layers do not suit this model: its scores differ" in said
    saved = load_file(project.output / "model/adapter_model.safetensors")
    assert not any(tensor.any() for name, tensor in saved.items() if "lora_B" in name)
