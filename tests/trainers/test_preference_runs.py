"""dpo, kto and reward from a recipe to a saved model: the reference, resuming, and going on from another run."""

import json
import math

import pytest
import torch
from conftest import JUDGED
from peft import LoraConfig, PeftModel, get_peft_model
from reading import merge
from safetensors.torch import load_file
from toys import CHATML, EOS, multimodal, save_model, tiny_model, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from ftcli.recipe.data import Task
from ftcli.training.runner import ModelRunner
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401
from tests.trainers.test_preference_losses import chat, log_prob

LORA = {"r": 4}
TRAINERS = ["dpo", "kto", "reward"]
PAIRS = [merge(row, task=Task.PAIRS).examples[0].sequences for row in JUDGED]


@pytest.fixture
def project(project):
    project.write_rows([row | {"completion": row["chosen"]} for row in JUDGED])
    project.recipe |= {
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl", "on_overlap": "keep"},
        "optimizer": {"learning_rate": 0.01},
    }
    project.recipe["trainer"] |= {"type": "dpo", "epochs": 2}
    return project


def margin(policy, reference):
    leads = [[log_prob(policy, side) - log_prob(reference, side) for side in pair] for pair in PAIRS]
    return pytest.approx(0.1 * sum(good - bad for good, bad in leads).item() / len(leads), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("trainer", ["dpo", "kto"])
@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", ["adapter.r=2"]),
        ("llama", ["trainer.precision=bf16"]),
        ("gpt2", []),
        ("opt", ["trainer.activation_checkpointing=true"]),
    ],
)
@pytest.mark.slow_after(2)
def test_the_reference_is_the_starting_policy_without_dropout(project, trainer, family, extra):
    dropout = {"llama": {"attention_dropout": 0.5}, "gpt2": {"resid_pdrop": 0.5}, "opt": {"dropout": 0.5}}[family]
    base = save_model(tiny_model(family, **dropout), project.folder / "base")
    project.run("train", f"base_model={base}", f"trainer.type={trainer}", *extra)
    steps, first = project.metrics(), pytest.approx(math.log(2) if trainer == "dpo" else 0.5, rel=1e-6)
    for line in (steps[0], project.metrics("eval")[0]):
        assert (line["loss"], line["margin"], line["accuracy"], line.get("kl", 0)) == (first, 0, 0.5, 0)
    assert project.metrics("eval")[-1]["loss"] < steps[0]["loss"] - 0.01
    assert trainer == "dpo" or any(line["kl"] > 0 for line in steps)


def test_layers_are_still_recomputed_without_dropout(project, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaAttention

    forward, calls = LlamaAttention.forward, []

    def counted(*given, **more):
        tree = more.get("ftcli_tree")
        calls.append(torch.is_grad_enabled() and bool(tree and tree.on_failure))  # not in the self-check
        return forward(*given, **more)

    monkeypatch.setattr(LlamaAttention, "forward", counted)
    for recompute in (False, True):
        project.run("train", f"trainer.activation_checkpointing={recompute}", "trainer.max_steps=1", "--overwrite")
    assert sum(calls) == 2 + 4


@pytest.mark.parametrize("named", [False, True])
def test_the_reported_margin_is_the_saved_models_over_the_reference(project, llama_folder, named):
    other = save_model(tiny_model("qwen3"), project.folder / "other")
    project.run("train", *[f"trainer.reference={other}"] * named)
    tuned, reference = map(
        AutoModelForCausalLM.from_pretrained, (project.output / "model", other if named else llama_folder)
    )
    assert project.metrics("eval")[-1]["margin"] == margin(tuned, reference)
    assert ("trainer.reference" in project.state()["fingerprints"]) == named


def test_a_reference_with_other_tokens_is_refused(project):
    other = save_model(tiny_model(), project.folder / "other", toy_tokenizer("pieces"))
    assert "another vocabulary" in project.run("preprocess", f"trainer.reference={other}", status=2).stderr


def test_each_example_that_is_visited_gets_one_reference_pass(project, stop, monkeypatch):  # noqa: F811
    totals, scored = ModelRunner.totals, []
    monkeypatch.setattr(
        ModelRunner, "totals", lambda self, rows: scored.extend(r.source for r in rows) or totals(self, rows)
    )
    project.recipe["data"] = {"train": "rows.jsonl"}
    project.recipe["optimizer"] |= {"schedule": "constant", "warmup": 0}
    stop(1, "trainer.max_steps=2")
    assert len(scored) == len(set(scored)) == 8
    project.run("train", "trainer.max_steps=9")  # the other rows are scored by the starting weights, not step 1's
    assert len(scored) == len(set(scored)) == 11
    assert result(project) == unbroken(project, "trainer.max_steps=9")


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow_after(1)
def test_stop_and_resume_is_bit_exact(project, stop, trainer, lost):  # noqa: F811
    project.recipe |= {"adapter": LORA if lost else None}
    project.recipe["trainer"] |= {"type": trainer, "eval_every": 2}
    stop(2)
    assert (project.output / "reference.safetensors").exists() == (trainer != "reward")
    if lost and trainer != "reward":
        (project.output / "reference.safetensors").write_bytes(b"damaged")
    assert ("with the reference model" in project.run("train").stderr) == (lost and trainer != "reward")
    assert result(project) == unbroken(project)


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow_after(1)
def test_periodic_evaluation_on_a_saved_data_set_and_on_a_file(project, trainer):
    import datasets

    datasets.Dataset.from_list([row | {"completion": row["chosen"]} for row in JUDGED]).save_to_disk("saved")
    project.recipe["trainer"] |= {"type": trainer, "eval_every": 2, "keep_best": "margin"}
    project.run("train", "data.eval=saved")
    assert [[line["step"] for line in project.metrics(split)] for split in ("eval", "train")] == [
        [0, 2, 4, 6],
        [*range(1, 7)],
    ]
    assert result(project) == unbroken(project, "trainer.micro_batch_tokens=auto")
    wanted = {"loss", "accuracy", "margin", "chosen_reward", "rejected_reward"}
    wanted |= {"chosen_log_prob", "rejected_log_prob"} if trainer != "reward" else set()
    assert wanted <= project.metrics("eval")[-1].keys() and wanted <= project.metrics()[0].keys()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_dpo_goes_on_from_an_adapter_with_its_template_and_tokens(project, tied):
    tokenizer = toy_tokenizer(template=None)
    base = save_model(
        tiny_model(vocab_size=len(tokenizer), tie_word_embeddings=tied, eos_token_id=EOS),
        project.folder / "base",
        tokenizer,
    )
    (project.folder / "chat.jinja").write_text(CHATML.replace("im_end", "done"))
    project.recipe["base_model"] = str(base)
    first = ["preprocessing={chat_template: chat.jinja, new_special_tokens: ['<|done|>']}", "adapter.r=3"]
    project.run("train", "trainer.type=sft", *first, "output_dir=sft")
    project.run("train", "adapter.path=sft/model")
    assert project.metrics()[0]["loss"] == pytest.approx(math.log(2), rel=1e-6)

    def loaded(run):
        model = AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(len(tokenizer) + 1)
        return PeftModel.from_pretrained(model, f"{run}/model")

    tokenizer, tuned, start = AutoTokenizer.from_pretrained("run/model"), loaded("run"), loaded("sft")
    template, done = tokenizer.chat_template, tokenizer.convert_tokens_to_ids("<|done|>")
    pairs = [merge(row, tokenizer, template, task=Task.PAIRS).examples[0].sequences for row in JUDGED]
    leads = [log_prob(tuned, a) - log_prob(start, a) - log_prob(tuned, b) + log_prob(start, b) for a, b in pairs]
    assert project.metrics("eval")[-1]["margin"] == pytest.approx(0.1 * sum(leads).item() / len(leads), rel=1e-4)
    assert done in json.loads((project.output / "model/generation_config.json").read_text())["eos_token_id"]
    project.run("train", "trainer.type=reward", "adapter.path=sft/model", "optimizer.learning_rate=0", "--overwrite")
    saved = load_file(project.output / "model/model.safetensors")
    assert all(
        torch.allclose(saved[name], value, atol=1e-6)
        for name, value in start.merge_and_unload().state_dict().items()
        if "lm_head" not in name
    )


def test_an_adapter_for_another_model_is_refused(project):
    project.run("train", "adapter.r=2", "output_dir=first")
    for name, model in (("wide", tiny_model(hidden_size=64)), ("deep", tiny_model(num_hidden_layers=3))):
        save_model(model, project.folder / name)
        assert "does not fit" in project.run("train", "adapter.path=first/model", f"base_model={name}", status=2).stderr
    assert (
        "would delete"
        in project.run("train", "adapter.path=first/model", "output_dir=first", "--overwrite", status=2).stderr
    )


def stock_margin(folder, as_text=None):
    """From one padded batch, with no ftcli."""
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager"),
        AutoTokenizer.from_pretrained(folder),
    )
    chats = [chat(row, side) for side in ("chosen", "rejected") for row in JUDGED]
    options = {"padding": True, "return_tensors": "pt"}
    if as_text:
        inputs = tokenizer([a["content"] + b["content"] + tokenizer.eos_token for a, b in chats], **options)
    else:
        inputs = tokenizer.apply_chat_template(chats, **options)
    good, bad = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, 0].chunk(2)
    return pytest.approx((good - bad).mean().item(), rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "opt", "qwen3_moe", "bloom", "gemma3"])
@pytest.mark.parametrize("adapter", [None, LORA])
@pytest.mark.slow_after(2)
def test_a_reward_model_loads_in_stock_transformers_with_the_same_scores(project, family, adapter):
    model = multimodal(family) if family == "gemma3" else tiny_model(family)
    project.recipe |= {"base_model": str(save_model(model, project.folder / "base")), "adapter": adapter}
    facts = json.loads(project.run("train", "trainer.type=reward", "--json").stdout)
    assert facts["eval"]["after"]["margin"] == stock_margin(project.output / "model")
    assert facts["eval"]["after"]["accuracy"] > 0.8 and facts["eval"]["before"]["loss"] == pytest.approx(
        math.log(2), abs=0.05
    )
    assert project.state()["layout"] == ("shared" if family == "bloom" else "tree")


@pytest.mark.parametrize("template", [None, CHATML.replace("<|im_end|>\n", "</s>")])
def test_a_reward_is_read_at_a_final_token_that_was_the_padding(project, template):
    project.recipe["base_model"] = str(
        save_model(tiny_model(), project.folder / "base", toy_tokenizer(template=template))
    )
    facts = json.loads(project.run("train", "trainer.type=reward", "--json").stdout)
    assert facts["eval"]["after"]["margin"] == stock_margin(project.output / "model", as_text=not template)
    model, ids = AutoModelForSequenceClassification.from_pretrained("run/model"), torch.tensor([[5, EOS, 7, 8, EOS]])
    assert torch.equal(model(ids).logits[0], model.score(model.model(ids)[0])[0, 4])


def test_a_reward_model_can_be_trained_further_and_cannot_generate(project):
    project.recipe["trainer"]["type"] = "reward"
    project.run("train", "output_dir=first")
    project.run("train", "base_model=first/model")
    assert project.metrics("eval")[0]["margin"] == project.metrics("eval", project.folder / "first")[-1]["margin"]
    assert (
        "is a reward model" in project.run("preprocess", "base_model=first/model", "trainer.type=dpo", status=2).stderr
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("trainer.loss=hinge trainer.label_smoothing=0.1", "trainer.label_smoothing: has no effect on the hinge loss"),
        ("trainer.target_margin=1", "trainer.target_margin: has no effect on the sigmoid loss"),
        ("trainer.loss=orpo trainer.reference=a/b", "trainer.reference: has no effect on the orpo loss"),
        ("trainer.loss=robust", "Set trainer.label_smoothing"),
        ("trainer.loss=sigmod", "Did you mean sigmoid?"),
        ("trainer.type=sft trainer.loss=ipo", "or set trainer.type to dpo"),
        ("trainer.type=reward trainer.beta=1", "set trainer.type to dpo or kto"),
        ("trainer.keep_best=perplexity trainer.eval_every=1", "Write loss or accuracy or margin"),
        ("trainer.good_weight=2", "set trainer.type to kto"),
        ("adapter.dropout=0.1", "adapter.dropout: has no effect on dpo"),
        ("adapter.path=. adapter.r=4", "an adapter that is loaded from a path keeps its saved settings"),
        ("adapter.path=.", "has no adapter_config.json"),
        ("data.completion={chosen}", "data.completion: has no effect on dpo"),
        ("data.margin=label", "data.margin: has no effect on dpo"),
        ("trainer.type=sft data.chosen={chosen}", "data.chosen: has no effect on sft"),
        ("preprocessing.train_on=everything", "preprocessing.train_on: has no effect on dpo"),
    ],
)
def test_a_key_that_the_trainer_or_loss_does_not_use_is_an_error(project, overrides, words):
    assert words in project.run("validate", *overrides.split(), status=2).stderr


@pytest.mark.parametrize(
    ("trainer", "overrides"),
    [
        ("dpo", ["trainer.beta=1", "trainer.label_smoothing=0.2", "trainer.sft_weight=1", "trainer.loss=simpo"]),
        ("kto", ["trainer.beta=1", "trainer.good_weight=2", "trainer.bad_weight=2"]),
        ("reward", ["trainer.centring=1", "data.margin=lead"]),
    ],
)
@pytest.mark.slow
def test_a_key_takes_effect(project, trainer, overrides):
    project.write_rows([row | {"completion": row["chosen"], "lead": i} for i, row in enumerate(JUDGED)])
    project.recipe["trainer"] |= {"type": trainer, "max_steps": 2}
    assert len({unbroken(project, *given)[1][0] for given in ([], *zip(overrides))}) == 1 + len(overrides)
    assert "already finished" in project.run("train", overrides[-1], "output_dir=unbroken").stdout


@pytest.mark.parametrize(
    ("options", "grow"),
    [
        ({"target_modules": ["q_proj", "lm_head", "embed_tokens"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, True),
        ({"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [2, 3]}}, False),
    ],
)
@pytest.mark.slow_after(1)
def test_an_adapter_from_stock_peft_is_continued(project, options, grow):
    tokenizer = toy_tokenizer()
    base = project.recipe["base_model"] = str(
        save_model(tiny_model(vocab_size=len(tokenizer)), project.folder / "base")
    )

    def loaded():
        model = AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(len(tokenizer))
        return model

    tokenizer.add_tokens(["<|new|>"] * grow, special_tokens=True)
    start = get_peft_model(loaded(), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)).eval()
    start.save_pretrained("theirs")
    tokenizer.save_pretrained("theirs")
    project.run("train", "adapter.path=theirs")
    assert project.metrics("eval")[-1]["margin"] == margin(PeftModel.from_pretrained(loaded(), "run/model"), start)
    project.run("train", "adapter.path=theirs", "trainer.type=reward", "--overwrite")
    assert project.metrics("eval")[-1]["margin"] == stock_margin("run/model")


def test_a_named_reference_rounds_as_the_policy_does(project, llama_folder):
    project.run("train", f"trainer.reference={llama_folder}", "trainer.precision=bf16")
    assert project.metrics()[0]["margin"] == 0


def test_a_padding_token_is_added_where_no_special_token_can_serve(project):
    tokenizer = toy_tokenizer()
    tokenizer.bos_token = "</s>"
    tokenizer.chat_template = CHATML.replace("{{ bos_token }}", "<s>")
    base = save_model(tiny_model(vocab_size=len(tokenizer)), project.folder / "base", tokenizer)
    project.run("train", f"base_model={base}", "trainer.type=reward", "adapter.r=2")
    assert AutoTokenizer.from_pretrained("run/model").pad_token == "<|pad|>"
    assert project.metrics("eval")[-1]["margin"] == stock_margin("run/model")
