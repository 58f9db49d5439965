"""QK-Clip, with the logits measured independently through the stock eager attention."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from conftest import ROWS
from toys import TREE_FAMILIES, example, save_model, tiny_model, toy_tokenizer, uneven_examples
from transformers import AutoModelForCausalLM

from ftcli.errors import InputError
from ftcli.extensions import qk_clip
from ftcli.extensions.qk_clip import QkClip
from ftcli.forward.attention import masked
from ftcli.forward.optimizations import FORWARD_OPTIMIZATIONS
from ftcli.forward.probe import Probe
from ftcli.forward.verify import RunFacts, verify
from ftcli.model.structure import checkpoint_activations
from ftcli.recipe.optimizers import Muon
from tests.runs.test_resume import result, unbroken
from tests.training.test_step import stepper, terms, weights


@torch.no_grad()
def stock_peaks(model, rows, inputs=None):
    """[layers, heads]. Given `inputs`, each layer is fed what it got the first time, whatever earlier layers now do."""
    source, found, calls = sys.modules[type(model).__module__], {}, iter(range(10**6))
    eager, before = source.eager_attention_forward, model.config._attn_implementation

    def spy(module, query, key, value, mask, **options):
        key_of_each = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        logits = query @ key_of_each.mT * options["scaling"] + mask
        found[module] = torch.maximum(found.get(module, torch.tensor(-torch.inf)), logits.amax((0, 2, 3)))
        output, shares = eager(module, query, key, value, mask, **options)
        return (output if inputs is None else inputs.setdefault(next(calls), output)), shares

    model.set_attn_implementation("eager")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "eager_attention_forward", spy)
        for row in rows:
            model.eval()(input_ids=torch.tensor(row).long()[None], use_cache=False)
    model.set_attn_implementation(before)
    return torch.stack(list(found.values()))


ROWS_OF_IDS = [sequence.ids for one in uneven_examples() for sequence in one.sequences]


def clipping(model, tau, **options):
    steps = stepper(model, optimizer=Muon(type="muon"), extensions=[clip := QkClip(tau)], **options)
    scorer = steps.engine.scorer
    trusted = [
        replace(entry, check=lambda probe: "") for entry in FORWARD_OPTIMIZATIONS if entry.name in scorer.optimizations
    ]
    probe = Probe(scorer, list(range(10, 34)))
    probe.calibrate = lambda: None
    verify(probe, RunFacts(scorer.config), [*trusted, *clip.optimizations()])
    return steps


def lively(model):
    """Biases start at zero and gains at one, which would hide a wrong way of scaling them."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MODELS = {family: partial(tiny_model, family) for family in TREE_FAMILIES if family != "mamba"} | {
    "lfm2": partial(tiny_model, "lfm2", num_hidden_layers=3, layer_types=["full_attention", "conv", "full_attention"]),
    "llama, a key for each head": partial(tiny_model, num_key_value_heads=4, attention_bias=True),
    "cohere, with norms": partial(tiny_model, "cohere", use_qk_norm=True),
    "phi, with norms": partial(tiny_model, "phi", qk_layernorm=True),
    "gpt_bigcode": partial(
        tiny_model, "gpt_bigcode", num_key_value_heads=None, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    ),
    "bert, query and key": partial(
        tiny_model, "bert", is_decoder=True, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    ),
    "deepseek_v3": partial(tiny_model, "deepseek_v3", num_key_value_heads=4, head_dim=None, **LATENT),
}
SHARE_A_NORM = ("qwen3", "gemma3_text", "qwen3_moe", "phi, with norms", "lfm2")


@pytest.mark.parametrize("name", MODELS)
def test_heads_above_tau_come_down_to_it_and_the_others_are_untouched(name):
    model, inputs = lively(MODELS[name]()), {}
    before = stock_peaks(model, ROWS_OF_IDS, inputs)
    tau = float(before.flatten().sort().values[3:5].mean())
    line = (steps := clipping(model, tau)).train(1, terms(), 0.0)
    steps.engine.scorer.stock_model()
    assert line["max_attention_logit"] == pytest.approx(float(before.max()), rel=1e-5)
    assert line["clipped_heads"] == 4
    gamma = tau / before.clamp(min=tau)
    gamma = gamma.amin(1, keepdim=True) if name in SHARE_A_NORM else gamma
    assert torch.allclose(stock_peaks(model, ROWS_OF_IDS, inputs), before * gamma, rtol=1e-5, atol=1e-5)


def test_a_model_without_attention_is_refused():
    with pytest.raises(InputError, match="no attention layers"):
        clipping(tiny_model("mamba"), 1)


def test_query_and_key_share_gamma_unless_the_key_is_shared():
    for key_heads, powers in ((4, {"q_proj": 0.5, "k_proj": 0.5}), (2, {"q_proj": 1})):
        model = lively(tiny_model(num_key_value_heads=key_heads, attention_bias=True))
        start, gamma = weights(model), (3 / stock_peaks(model, ROWS_OF_IDS)).clamp(max=1)
        assert gamma.min() < 1 == gamma.max()
        clipping(model, 3).train(1, terms(), 0.0)
        for name, after in weights(model).items():
            if power := powers.get(name.split(".")[-2]):
                factors = gamma[int(name.split(".")[2])].repeat_interleave(8) ** power
                assert torch.allclose(after.view(32, -1), start[name].view(32, -1) * factors[:, None], rtol=1e-5)
            else:
                assert torch.equal(after, start[name]), name


def test_a_head_with_a_negative_peak_is_untouched():
    model = tiny_model("gpt2")
    for block in model.transformer.h:
        block.attn.c_attn.bias.data[:8], block.attn.c_attn.bias.data[32:40] = 20, -20
    start, before = weights(model), stock_peaks(model, ROWS_OF_IDS)
    assert before[:, 0].max() < -100 and before.max() < 100
    assert clipping(model, 100).train(1, terms(), 0.0)["clipped_heads"] == 0
    assert all(torch.equal(start[name], after) for name, after in weights(model).items())


@pytest.mark.parametrize("budget", [1, 1000])
def test_blocks_chunks_and_micro_batches_do_not_change_the_peaks(budget, monkeypatch):
    monkeypatch.setattr(masked, "MERGE_UP_TO", 12)
    monkeypatch.setattr(masked, "SPLIT_ABOVE", 9)
    monkeypatch.setattr(qk_clip, "CHUNK_LOGITS", 500)
    model = tiny_model("qwen2")
    expected, steps = stock_peaks(model, ROWS_OF_IDS), clipping(model, 1e9, budget=budget)
    measured = []
    monkeypatch.setattr(QkClip, "end_step", lambda _, found, update: measured.append(found.maxima) or {})
    steps.train(1, terms([example([7] * 90)]), 0.0)  # which the next step must forget
    steps.train(2, terms(), 0.0)
    assert torch.allclose(measured[1]["attention_logits"], expected.flatten(), rtol=1e-5)


def test_logits_are_measured_once_in_training_and_only_when_asked_for(monkeypatch):
    model, noted = tiny_model(), []
    checkpoint_activations(model)
    steps = clipping(model, 100, budget=1000)
    monkeypatch.setattr(qk_clip, "largest_logits", lambda call, _: noted.append(call.layer) or torch.zeros(4))
    steps.train(1, terms(), 0.0)
    steps.evaluate(1, *terms())
    stepper(tiny_model(), optimizer=Muon(type="muon")).train(1, terms(), 0.0)
    assert len(noted) == 2


def test_a_model_whose_logits_cannot_be_scaled_is_refused(project):
    model = tiny_model("qwen3")
    model.model.layers[1].self_attn.q_norm = torch.nn.RMSNorm(8, elementwise_affine=False)
    with pytest.raises(InputError, match=r"nothing that is known in model\.layers\.1\.self_attn scales"):
        clipping(model, 100)
    model = tiny_model()  # a norm that no name gives away
    model.model.layers[0].self_attn.q_proj.__class__ = type("Odd", (torch.nn.Linear,), {"__call__": normalised})
    with pytest.raises(InputError, match=r"layers\.0\.self_attn"):
        clipping(model, 100)
    project.recipe["base_model"] = str(save_model(tiny_model("bloom"), project.folder / "base"))
    assert "measured on the prefix tree" in project.run("train", "optimizer.type=muon_clip", status=2).stderr


def normalised(layer, inputs):
    return torch.nn.functional.normalize(torch.nn.Linear.__call__(layer, inputs), dim=-1)


def test_a_run_says_when_heads_are_scaled_together(project):
    project.recipe["base_model"] = str(save_model(tiny_model("qwen3"), project.folder / "base"))
    assert "scales a layer's heads together" in project.run("train", "optimizer.type=muon_clip").stderr


@pytest.mark.slow
def test_a_run_blows_up_under_muon_and_stays_near_tau_under_muon_clip(project):
    project.recipe["trainer"] |= {"batch_size": 11, "max_steps": 30}
    project.recipe["optimizer"] = {"type": "muon", "learning_rate": 0.15, "schedule": "wsd", "warmup": 0, "decay": 10}
    chats = [[{"role": "user", "content": r["text"]}, {"role": "assistant", "content": r["category"]}] for r in ROWS]
    rows = [ids[:-1] for ids in toy_tokenizer().apply_chat_template(chats)["input_ids"]]

    def largest():
        return float(stock_peaks(AutoModelForCausalLM.from_pretrained("unbroken/model"), rows).max())

    plain, blown = unbroken(project), largest()
    project.run("train", "optimizer.type=muon_clip", "optimizer.tau=1e9")
    assert result(project)[1] == plain[1]
    lines = unbroken(project, "optimizer.type=muon_clip", "optimizer.tau=10")[0]
    assert blown > 100 and 8 < largest() < 12 and sum(line["clipped_heads"] for line in lines) > 20
    assert lines[-1]["loss"] < lines[0]["loss"] / 10
