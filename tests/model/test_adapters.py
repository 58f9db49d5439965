"""QLoRA, DoRA, rsLoRA and modules that train whole."""

import copy
import json
import re

import bitsandbytes.functional as bnb
import pytest
import torch
from conftest import JUDGED, REWARDS, ROWS
from peft import PeftModel
from safetensors.torch import load_file
from toys import END, EOS, assert_same_tensors, example, save_model, stock_loss, tiny_model, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from ftcli.build import policy as policy_builder
from tests.forward.test_families import assert_matches_stock, checked, faults, with_lora
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401


def rounded(model, kind):
    """An ordinary model whose linear layers hold what bitsandbytes makes of their weights."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and name != "lm_head":
            weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().contiguous()
            if kind == "nf4":
                row = weight.view(1, -1)  # with AVX-512, bitsandbytes misreads rows that are not whole blocks
                codes = bnb.quantize_4bit(row, quant_type="nf4", compress_statistics=True)
                weight = bnb.dequantize_4bit(*codes).view_as(weight)
            else:
                weight = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.half())[:2])
            layer.weight.data = weight.T.contiguous() if isinstance(layer, Conv1D) else weight
    return model


def loss_on_rows(model):
    tokenizer, examples = toy_tokenizer(), []
    for row in ROWS:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["text"]}], add_generation_prompt=True)
        answer = [*tokenizer.encode(row["category"], add_special_tokens=False), END]
        examples.append(example(prompt["input_ids"] + answer, skip=len(prompt["input_ids"])))
    return stock_loss(model, examples).item()


def as_the_card_says(folder):
    names = {}
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    exec(code.replace('folder = "."', f"folder = {str(folder)!r}"), names)
    return names["model"]


@pytest.fixture
def project(project):
    project.recipe |= {"adapter": {"r": 4}, "optimizer": {"learning_rate": 0.01}}
    project.recipe["data"] |= {"eval": "rows.jsonl", "on_overlap": "keep"}
    return project


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.slow_after(1)
def test_a_quantised_run_equals_one_on_the_rounded_weights(project, kind, family, dora):
    base = save_model(tiny_model(family, hidden_size=64), project.folder / "base")
    plain = save_model(rounded(tiny_model(family, hidden_size=64), kind), project.folder / "plain")
    project.recipe |= {"adapter": {"r": 4, "dora": dora}, "optimizer": {"type": "sgd", "learning_rate": 0.1}}
    project.recipe["base_model"] = {"name": str(base), "quantization": kind}
    project.run("train", "trainer.micro_batch_tokens=1")
    expected = unbroken(project, f"base_model={{name: {plain}, quantization: null}}")[0]
    for key in ("loss", "grad_norm"):
        assert [line.get(key, 0) for line in result(project)[0]] == pytest.approx(
            [e.get(key, 0) for e in expected], 1e-5
        )
    assert_same_tensors(*(load_file(f"{run}/model/adapter_model.safetensors") for run in ("run", "unbroken")))
    state, other = project.state(), json.loads((project.folder / "unbroken/run.json").read_text())
    assert (state["layout"], state["parameters"]) == ("tree", other["parameters"])
    if not dora:  # stock int8 rounds the activations too
        reloaded = as_the_card_says(project.output / "model")
        assert reloaded.is_quantized
        assert loss_on_rows(reloaded.train()) == pytest.approx(expected[-1]["loss"], 1e-5 if kind == "nf4" else 1e-2)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.slow
def test_a_checkpoint_that_is_already_quantised_trains_alike_and_resumes(project, llama_folder, stop, kind):  # noqa: F811
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**(settings if kind == "nf4" else {"load_in_8bit": True}))
    save_model(AutoModelForCausalLM.from_pretrained(llama_folder, quantization_config=config), project.folder / "small")
    project.recipe["trainer"]["precision"] = "bf16"
    said = project.run("train", "base_model=small", "output_dir=whole").stderr
    assert f"base_model.quantization: {kind} would keep it so" in said
    project.recipe["base_model"] = {"name": "small", "quantization": kind}
    stop(1)
    project.run("train")
    assert result(project) == unbroken(project)
    fresh = unbroken(project, f"base_model.name={llama_folder}")[0]
    assert [line["loss"] for line in result(project)[0]] == pytest.approx([line["loss"] for line in fresh], 2e-2)


@pytest.mark.parametrize(("family", "kind"), [("llama", "nf4"), ("gpt2", "nf4"), ("llama", "int8")])
@pytest.mark.slow_after(1)
def test_a_reward_model_is_merged_into_the_rounded_weights(project, family, kind):
    project.write_rows(JUDGED)
    base = save_model(tiny_model(family, hidden_size=64), project.folder / "base")
    project.recipe |= {"base_model": {"name": str(base), "quantization": kind}}
    project.recipe["data"] = {"train": "rows.jsonl", "eval": "rows.jsonl", "on_overlap": "keep"}
    project.run("train", "trainer.type=reward", "adapter.dora=true")
    model = AutoModelForSequenceClassification.from_pretrained(project.output / "model")
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["chosen"]}] for r in JUDGED]
    rewards = [
        model(torch.tensor([ids])).logits.item() for ids in toy_tokenizer().apply_chat_template(chats)["input_ids"]
    ]
    assert sum(rewards) / len(rewards) == pytest.approx(project.metrics("eval")[-1]["chosen_reward"], 1e-4)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.slow
def test_a_quantised_teacher_equals_its_rounded_weights(project):
    save_model(tiny_model("qwen3", hidden_size=64), project.folder / "teacher")
    save_model(rounded(tiny_model("qwen3", hidden_size=64), "nf4"), project.folder / "plain")
    project.recipe["trainer"] |= {"type": "gkd", "on_policy": 0, "max_steps": 1}
    runs = [unbroken(project, f"trainer.teacher={one}")[0] for one in ("plain", "{name: teacher, quantization: nf4}")]
    assert [line["loss"] for line in runs[1]] == pytest.approx([line["loss"] for line in runs[0]], 1e-5)


@pytest.mark.parametrize(
    ("family", "options", "chunked"),
    [
        ("llama", {"dora": True}, True),
        ("gpt2", {"dora": True, "rslora": True}, True),
        ("llama", {"dora": True, "target_modules": ["v_proj", "lm_head"]}, False),
        ("phi", {"modules_to_save": ["lm_head", "mlp", "final_layernorm"]}, True),
        ("gpt2", {"modules_to_save": ["wte"]}, True),
    ],
)
def test_loss_and_gradient_equal_stock_pefts(family, options, chunked):
    model = with_lora(tiny_model(family), **options)
    scorer, report = checked(model)
    assert faults(report) == (set() if chunked else {"chunked_head"})
    for parameter in (p for p in model.parameters() if p.requires_grad):  # as after some training
        parameter.data += 0.05 * torch.randn_like(parameter)
    stock = copy.deepcopy(model)
    stock.set_attn_implementation("eager")
    assert_matches_stock(scorer, stock)


def test_dora_and_rslora_equal_their_formulas():
    layer = with_lora(tiny_model(), dora=True, rslora=True, alpha=6).model.layers[0].mlp.up_proj
    inputs, lengths = torch.randn(5, 32), layer.lora_magnitude_vector["default"].weight
    assert torch.allclose(lengths, layer.weight.norm(dim=1))
    weight = layer.weight + 6 / 4**0.5 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    assert torch.allclose(
        layer(inputs), inputs @ (lengths[:, None] * weight / weight.norm(dim=1, keepdim=True)).T, atol=1e-5
    )


KINDS = {
    "dora": ({}, {"dora": True, "rslora": True}),
    "norms and head": ({}, {"modules_to_save": ["lm_head", "norm", "input_layernorm"]}),
    "tied head": ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
    "tied, new stop": ({"tie_word_embeddings": True, "eos_token_id": EOS}, {"modules_to_save": ["embed_tokens"]}),
    "untied, new stop": ({"eos_token_id": EOS}, {"modules_to_save": ["embed_tokens"]}),
    "a whole layer": ({}, {"modules_to_save": ["layers.1", "layers.1.mlp"]}),
    "gpt2": ({"family": "gpt2"}, {"modules_to_save": ["wte", "ln_f"]}),
    "router": ({"family": "mixtral"}, {"modules_to_save": ["gate"]}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_after(1)
def test_the_adapter_moves_reloads_in_stock_peft_and_can_be_continued(project, kind):
    base = save_model(tiny_model(**KINDS[kind][0]), project.folder / "base")
    project.recipe |= {"base_model": str(base), "adapter": {"r": 4, **KINDS[kind][1]}}
    project.run("train")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), project.output / "model")
    loss, named = project.metrics("eval")[-1]["loss"], dict(model.named_parameters())
    assert loss_on_rows(model) == pytest.approx(loss, 1e-5)
    copies = {name: name.replace("modules_to_save.default", "original_module") for name in named if "_to_save" in name}
    assert bool(copies) == (kind != "dora") and not any(torch.equal(named[a], named[b]) for a, b in copies.items())
    assert (
        model.get_input_embeddings().weight is model.get_output_embeddings().weight
    ) == model.config.tie_word_embeddings
    project.recipe["adapter"] = {"path": "run/model", "lora_plus": 2}
    lines = unbroken(project)[0]
    assert lines[0]["loss"] == pytest.approx(loss, 1e-6) and lines[-1]["loss"] < loss
    project.write_rows(JUDGED, "pairs.jsonl")
    project.recipe["data"] = {"train": "pairs.jsonl"}
    assert len(unbroken(project, "trainer.type=reward", "trainer.max_steps=1")[0]) == 1


@pytest.mark.parametrize("adapter", ["{dora: true}", "{modules_to_save: [norm]}"])
@pytest.mark.slow_after(1)
def test_grpos_reference_is_the_starting_model_whatever_the_adapter_trains(project, llama_folder, adapter):
    (project.folder / "rewards.py").write_text(REWARDS)
    project.recipe["trainer"] |= {"type": "grpo", "rewards": ["rewards.py:even"], "group_size": 2, "beta": 0.1}
    project.recipe["trainer"]["sampling"] = {"max_new_tokens": 4}
    del project.recipe["data"]["eval"], project.recipe["data"]["on_overlap"]
    own, named = (
        unbroken(project, f"adapter={adapter}", *more)[0] for more in ([], [f"trainer.reference={llama_folder}"])
    )
    assert [line["kl"] for line in own] == pytest.approx([line["kl"] for line in named], 1e-4, 1e-9)


def test_a_frozen_base_stays_in_half_precision(project, monkeypatch):
    made, policy = [], policy_builder.build_policy
    monkeypatch.setattr(policy_builder, "build_policy", lambda *given: made.append(policy(*given)) or made[0])
    project.run("train", "trainer.precision=bf16", "adapter.modules_to_save=[norm]", "adapter.dora=true")
    kinds = {(p.requires_grad, p.dtype) for p in made[0][0].parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize(
    ("command", "overrides", "said"),
    [
        ("validate", "base_model.quantization=nf4 adapter=null", "nothing would train"),
        ("validate", "base_model.quantization=int8 engine.type=fsdp", "Use nf4 with fsdp"),
        ("validate", "base_model.quantization=4bit", "Did you mean nf4?"),
        ("validate", "adapter.type=qlora", "base_model.quantization to nf4"),
        ("validate", "adapter.use_dora=true", "Did you mean dora?"),
        ("preprocess", "adapter.target_modules=[v_porj]", "Did you mean v_proj?"),
        ("preprocess", "adapter.modules_to_save=[lm_haed]", "Did you mean lm_head?"),
        ("preprocess", "adapter.modules_to_save=[mlp] adapter.target_modules=[up_proj]", "Keep it in only one"),
        ("train", "adapter.modules_to_save=[mlp] base_model.quantization=int8", "cannot train whole"),
    ],
)
def test_mistakes(project, command, overrides, said):
    assert said in project.run(command, *overrides.split(), status=2).stderr
