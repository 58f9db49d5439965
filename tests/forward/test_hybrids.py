"""Recurrent layers, sinks, chunks and shared rows on the fast path, against the stock model."""

import copy

import numpy as np
import pytest
import torch
from families import shrunk_model
from family_table import TRAINERS, RefusedError, Trial
from hypothesis import given
from hypothesis import strategies as st
from toys import example, stock_loss, tiny_model, uneven_examples

from ftcli.build.runner import describe
from ftcli.data.branches import path_to, plan_calls
from ftcli.data.packing import shared_batch, tree_batch
from ftcli.errors import InputError
from ftcli.extensions.hybrid import MixerState
from ftcli.forward.context import RecurrentStates
from ftcli.model import structure
from tests.forward.test_families import assert_matches_stock, checked, faults, layout, our_loss, with_lora

TODAYS = ["qwen3_5_text", "gpt_oss", "llama4_text", "qwen3_5_moe_text", "qwen3_next", "granitemoehybrid"]
TODAYS += ["nemotron_h", "lfm2", "lfm2_moe", "gemma4_text", "gemma3n_text"]
WITH_SHARED_ROWS = ["deepseek_v32", "roberta", "rwkv", "inkling_text"]
ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=9)


@pytest.mark.parametrize("family", TODAYS)
@pytest.mark.slow_after(3)
def test_todays_families_take_the_tree_and_equal_stock(family):
    stock = copy.deepcopy(model := with_lora(shrunk_model(family)))
    scorer, report = checked(model)
    assert not report.faults, report
    assert_matches_stock(scorer, stock)


@pytest.mark.parametrize("family", [*TODAYS, "qwen3_5", "gemma4", "llama4", "mamba", "whisper", *WITH_SHARED_ROWS])
@pytest.mark.slow
def test_whole_runs_train_sample_and_export_as_stock_does(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial = Trial(family, tmp_path)
    for trainer in TRAINERS:
        trial.check_training(trainer)
        assert trial.project.state()["layout"] == ("shared" if family in WITH_SHARED_ROWS else "tree")
    trial.check_sampling()
    trial.check_export()


@given(ROWS, st.integers(0, 6), st.booleans(), st.booleans())
def test_each_path_is_computed_in_order_from_its_trunks_state(rows, cost, trunks, padding):
    batch = tree_batch([example(row) for row in rows])
    paths = [path_to(last, batch.ends) for last in batch.lasts]
    calls = plan_calls(paths, cost, trunks, padding)

    def before(call):
        return [] if call.after is None else [*before(calls[call.after]), *calls[call.after].tokens[0]]

    assert sorted(path for call in calls for path in call.paths) == list(range(len(rows)))
    for number, call in enumerate(calls):
        assert call.after is None or (trunks and call.after < number and call.tokens.shape[1] > 1)
        for path, tokens in zip(call.paths, call.tokens, strict=False):
            seen = batch.input_ids[0, [*before(call), *tokens]].tolist()
            assert seen[: len(rows[path])] == rows[path] and (padding or len(seen) == len(rows[path]))


@given(ROWS)
def test_shared_rows_number_each_prefix_by_its_first_place(rows):
    batch = shared_batch([example(row) for row in rows])
    firsts = {}
    for number, row in enumerate(rows):
        for place in range(batch.first_occurrences.shape[1]):
            first = firsts.setdefault(tuple(row[: place + 1]), number * batch.first_occurrences.shape[1] + place)
            assert batch.first_occurrences[number, place] == first


def rows_through(layer):
    seen = []
    layer.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:-1].numel()))
    return seen


def test_a_mixer_computes_a_long_prompt_once():
    prompt = np.random.RandomState(0).randint(4, 400, 200).tolist()
    examples = [example(prompt + [4 + number] * (3 + number), skip=200) for number in range(6)]
    stock = copy.deepcopy(model := shrunk_model("qwen3_5_text"))
    scorer, _ = checked(model)
    mixer = model.model.layers[0].linear_attn
    projected, normed = rows_through(mixer.in_proj_qkv), rows_through(mixer.norm)
    assert our_loss(scorer, examples, 1000) == pytest.approx(stock_loss(stock, examples).item(), 1e-5)
    assert sum(projected) == 200 + sum(range(3, 9))
    assert sum(normed) == (200 + 6 * 8) * mixer.num_v_heads


def test_shared_rows_give_linear_layers_each_prefix_once():
    scorer, report = checked(model := tiny_model("bloom"))
    assert layout(report) == "shared"
    seen = rows_through(model.transformer.h[0].mlp.dense_h_to_4h)
    our_loss(scorer, [example([*range(5, 35), last]) for last in range(40, 44)], 1000)
    assert seen == [30 + 4]


def test_activation_checkpointing_on_a_hybrid_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial = Trial("qwen3_next", tmp_path)
    trial.project.recipe["trainer"] |= {"activation_checkpointing": True, "micro_batch_tokens": 150}
    trial.check_training("dpo")


class Tagged(torch.nn.Module):
    """A mixer whose result is 1% off whenever it is run on the paths of a tree."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(1, 1, 1).requires_grad_(False)

    def forward(self, hidden_states, **_):
        return hidden_states.cumsum(1) * (1.01 if self.config._attn_implementation == "ftcli_tree" else 1)


@pytest.mark.parametrize(
    "planted", [Tagged, lambda: lambda hidden_states, **_: hidden_states.cumsum(1)], ids=["wrong", "unknown"]
)
def test_the_self_check_catches_a_mixer_that_is_handled_wrongly(planted):
    model = tiny_model("lfm2")
    del model.model.layers[0].conv
    model.model.layers[0].conv = planted()
    model.model.layers[0].conv.config = model.config
    stock = copy.deepcopy(model)
    scorer, report = checked(model)
    assert layout(report) == "shared" and "differ" in describe(report)
    assert_matches_stock(scorer, stock)


def test_a_state_that_loses_its_gradient_is_not_handed_on(monkeypatch):
    update = MixerState.update_recurrent_state
    monkeypatch.setattr(MixerState, "update_recurrent_state", lambda s, x, *i: update(s, x.detach(), *i))
    stock = copy.deepcopy(
        model := shrunk_model("qwen3_5_text", layer_types=["linear_attention"] * 3 + ["full_attention"])
    )
    for one in (model, stock):
        one.model.layers[2].linear_attn.A_log.data.fill_(-3)  # it remembers
    scorer, report = checked(model)
    assert faults(report) == {"mixer_trunks"}
    assert_matches_stock(scorer, stock)


def test_a_cache_that_forgets_the_state_does_not_sample(monkeypatch):
    monkeypatch.setattr(RecurrentStates, "prompt_of_row", property(lambda _: [0] * 5, lambda *_: None), raising=False)
    report = checked(tiny_model("lfm2"))[1]
    assert faults(report) == {"kv_cache"} and "generate" in report.sampling_warnings[0]


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss", "granitemoehybrid"])
@pytest.mark.slow_after(1)
def test_bf16_keeps_the_fast_path(family):
    scorer, report = checked(with_lora(shrunk_model(family).bfloat16()), torch.bfloat16)
    assert not report.faults, report
    expected = stock_loss(copy.deepcopy(with_lora(shrunk_model(family))), uneven_examples()).item()
    assert our_loss(scorer, uneven_examples(), 1000) == pytest.approx(expected, 2e-2)


def test_the_kernels_that_a_model_would_use_are_named(monkeypatch):
    monkeypatch.setattr(structure, "find_spec", lambda name: name if name == "mamba_ssm" else None)

    def missing(family):
        return structure.missing_kernels(structure.token_mixers(shrunk_model(family)))

    assert missing("qwen3_5_text") == ["causal-conv1d", "flash-linear-attention"]
    assert missing("granitemoehybrid") == ["causal-conv1d"]
    assert missing("llama") == []


@pytest.mark.slow
def test_adapters_on_layers_that_share_a_weight_are_not_merged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RefusedError, match="cannot be merged"):
        Trial("zamba", tmp_path).check_export()


def test_rows_are_not_trained_in_a_head_that_peft_would_compute_without_its_scale():
    with pytest.raises(InputError, match="output layer"):
        with_lora(shrunk_model("dory"), rows=[3])
