"""Loss and gradient equal the stock model's, on whichever path the self-check picks."""

import copy

import optimization_table
import pytest
import torch
from scoring import packer_of, scorer_of
from toys import (
    OTHER_FAMILIES,
    TREE_FAMILIES,
    assert_same_tensors,
    example,
    gradients,
    randomise_lora,
    stock_loss,
    tiny_model,
    uneven_examples,
)

from ftcli.build.runner import describe, verified_scorer
from ftcli.data.packing import Packer
from ftcli.errors import InputError
from ftcli.forward.attention import masked
from ftcli.forward.head import chunks
from ftcli.model.adapter import add_lora
from ftcli.model.base import ModelInfo
from ftcli.model.positions import context_length
from ftcli.model.structure import checkpoint_activations
from ftcli.recipe.models import BaseModel, Lora
from ftcli.trainers.sft import CrossEntropy


def checked(model, dtype=torch.float32, **allowed):
    return verified_scorer(model, dtype, list(range(10, 34)), **allowed)


def faults(report):
    """The optimizations that were tried and left off. None are, on the fastest path."""
    return set(report.faults)


def layout(report):
    return Packer.using(report.enabled, 0).name


def with_lora(model, rows=(), **options):
    add_lora(model, ModelInfo(BaseModel(name="toy"), model.config, None, None), Lora(r=4, **options), rows)
    randomise_lora(model)
    return model


def our_loss(scorer, examples, budget):
    packer, objective = packer_of(scorer, budget), CrossEntropy()
    total = 0.0
    for micro in packer.cut(examples):
        loss = objective.sums(scorer, packer.batch(micro))["loss"] / objective.count(examples)
        loss.backward()
        total += loss.item()
    return total


def assert_matches_stock(scorer, stock, budget=1000):
    examples = uneven_examples()
    expected = stock_loss(stock, examples)
    expected.backward()
    assert our_loss(scorer, examples, budget) == pytest.approx(expected.item(), rel=1e-5)
    assert_same_tensors(gradients(scorer.model), gradients(stock))


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", [*TREE_FAMILIES, *OTHER_FAMILIES])
def test_family_matches_the_stock_model(family, adapter):
    model = with_lora(tiny_model(family)) if adapter else tiny_model(family)
    stock = copy.deepcopy(model).eval()
    if family == "gemma2":
        stock.set_attn_implementation("eager")
        model.set_attn_implementation("eager")
    scorer, report = checked(model)
    expected = {"mixer_trunks"} if family == "mamba" else set()  # whose code takes a state only for a single token
    assert faults(report) == (expected if family in TREE_FAMILIES else {"prefix_tree"}), report
    assert layout(report) == ("tree" if family in TREE_FAMILIES else "shared")
    assert bool(report.warnings) == (family in OTHER_FAMILIES)
    assert_matches_stock(scorer, stock)


@pytest.mark.parametrize("budget", [1, 70, 1000])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("layout", ["tree", "shared", "padded", "single"])
def test_layout_head_and_micro_batch_size_change_nothing(layout, chunked, budget, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunks, "CHUNK_ROWS_AT_LEAST", 7)
    monkeypatch.setattr(masked, "MERGE_UP_TO", 12)
    monkeypatch.setattr(masked, "SPLIT_ABOVE", 9)
    scorer = scorer_of(tiny_model("qwen2"), layout, ["chunked_head"] * chunked)
    assert_matches_stock(scorer, tiny_model("qwen2"), budget)


@pytest.mark.parametrize("family", ["llama", "phi"])
@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "lm_head"]}, {"rows": [1, 3]}], ids=["lora", "rows"])
def test_head_with_an_adapter_and_a_bias(family, options):
    model = tiny_model(family)
    if family == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    stock = copy.deepcopy(with_lora(model, **options))
    scorer, report = checked(model)
    assert not report.faults
    assert any("lm_head" in name for name, p in model.named_parameters() if p.requires_grad)
    assert_matches_stock(scorer, stock)


def test_activation_checkpointing_recomputes_and_changes_nothing():
    model = with_lora(tiny_model())
    stock = copy.deepcopy(model)
    checkpoint_activations(model)
    scorer, _ = checked(model)
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_matches_stock(scorer.train(), stock)
    assert len(calls) == 2


ROPES = {
    "longrope": ("phi3", {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}),
    "dynamic": ("llama", {"rope_type": "dynamic", "factor": 4.0}),
}


@pytest.mark.parametrize("layout", ["tree", "padded"])
@pytest.mark.parametrize("rope", ROPES)
def test_a_long_neighbour_does_not_change_a_short_rows_frequencies(rope, layout):
    family, parameters = ROPES[rope]
    limit = {"original_max_position_embeddings" if rope == "longrope" else "max_position_embeddings": 31}

    def fresh():
        return tiny_model(family, rope_parameters=dict(parameters), **limit)

    scorer = scorer_of(fresh(), layout)
    for one in [*uneven_examples(), example(list(range(5, 60)), list(range(5, 20)))]:
        rows = [type(one)("toy", (sequence,)) for sequence in one.sequences]
        counts = [CrossEntropy().count([row]) for row in rows]
        expected = sum(stock_loss(fresh(), [row]).item() * count for row, count in zip(rows, counts, strict=True))
        assert our_loss(scorer, [one], 1000) == pytest.approx(expected / sum(counts), rel=1e-5)
    assert context_length(scorer.config) == (124 if rope == "dynamic" else 512)


def test_a_soft_cap_too_gentle_for_the_probe_sends_us_to_the_stock_head():
    model = tiny_model(initializer_range=0.02)
    forward = model.forward

    def capped(**inputs):
        output = forward(**inputs)
        output.logits = 50 * torch.tanh(output.logits / 50)
        return output

    model.forward = capped
    _, report = checked(model)
    assert faults(report) == {"chunked_head"}
    assert "logits" in describe(report)


def test_a_scale_under_a_familiar_name_with_another_meaning_is_caught():
    model = tiny_model("hyperclovax", logits_scaling=2.0)
    stock = copy.deepcopy(model)
    scorer, report = checked(model)
    assert "chunked_head" not in report.enabled
    assert_matches_stock(scorer, stock)


def test_a_kind_of_layer_is_refused_though_the_probe_cannot_see_it():
    model = tiny_model()
    model.config.layer_types = ["full_attention", "indexed_attention"]
    report = checked(model)[1]
    assert layout(report) == "shared" and "indexed_attention" in describe(report)


def test_a_model_that_ignores_positions_is_caught_even_with_small_weights():
    model = tiny_model(initializer_range=0.02)
    model.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"position_ids": None}), with_kwargs=True)
    assert layout(checked(model)[1]) == "shared"


def test_a_model_that_padding_disturbs_runs_one_row_at_a_time():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * len(hidden))
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden.cumsum(1))
    assert layout(checked(model)[1]) == "single"


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(InputError, match="causal"):
        checked(tiny_model("bert", eos_token_id=3))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-2), (torch.float16, 5e-3)])
def test_half_precision_keeps_the_fast_path_and_stays_near_fp32(dtype, tolerance):
    scorer, report = checked(tiny_model(), dtype)
    assert not report.faults
    stock = tiny_model()
    expected = stock_loss(stock, uneven_examples())
    expected.backward()
    assert our_loss(scorer, uneven_examples(), 1000) == pytest.approx(expected.item(), rel=tolerance / 10)
    assert_same_tensors(gradients(scorer.model), gradients(stock), tolerance)
    assert layout(checked(tiny_model("bloom"), dtype)[1]) == "shared"


@pytest.mark.parametrize("family", ["mixtral", "phimoe", "qwen2_moe", "qwen3_moe", "gpt_oss"])
def test_all_linear_leaves_routers_and_the_head_alone(family):
    trained = [name for name, p in with_lora(tiny_model(family)).named_parameters() if p.requires_grad]
    assert trained
    assert not [name for name in trained if any(word in name for word in ("router", ".gate.", "_gate.", "lm_head"))]


def test_an_adapter_that_the_model_would_never_call_is_an_error():
    with pytest.raises(InputError, match="never calls dt_proj"):
        checked(with_lora(tiny_model("mamba"), target_modules=["in_proj", "dt_proj"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_that_magnifies_rounding_keeps_the_fast_path_in_half_precision(dtype):
    """Like GPT-2's, its logits share a large offset, so that half precision resolves them coarsely."""
    model = tiny_model("phi")
    model.lm_head.bias.data.fill_(-100)
    assert not checked(model.to(dtype), dtype)[1].faults


def test_the_manual_lists_the_table_of_optimizations(root):
    assert (root / "docs/reference/optimizations.md").read_text() == optimization_table.page(), "run make generated"
