"""`ftcli train`, from a recipe to a folder that stock libraries load."""

import json
import math
import shlex
import subprocess
import sys

import pytest
import torch
import yaml
from conftest import ON_TRAINING_ROWS, ROWS, ftcli
from families import shrunk_model
from peft import PeftModel
from safetensors.torch import load_file, save_file
from toys import BOS, CHATML, END, EOS, START, example, multimodal, save_model, stock_loss, tiny_model, toy_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

LORA = {"type": "lora", "r": 4}

# Runs in a new process, with no ftcli: the mean loss of each saved model on the rows, from stock parts alone.
RELOAD = """
import json, sys, torch, transformers
from peft import PeftModel
rows, losses = json.loads(sys.argv[1]), []
options = {"dtype": torch.float32, "attn_implementation": "eager"}
for auto, base, folder in json.loads(sys.argv[2]):
    model = getattr(transformers, auto).from_pretrained(base or folder, **options)
    model = PeftModel.from_pretrained(model, folder) if base else model
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0, 0
    for row in rows:
        chat = [{"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["category"] + "<|im_end|>", add_special_tokens=False)
        logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        count += len(answer)
    losses.append(total / count)
print(json.dumps(losses))
"""


SAVED = {
    "full, tied": (lambda: tiny_model(tie_word_embeddings=True), None),
    "full, untied": (tiny_model, None),
    "full, experts": (lambda: tiny_model("qwen3_moe"), None),
    "full, gemma3": (lambda: multimodal("gemma3"), None),
    "full, llava": (lambda: multimodal("llava"), None),
    "lora": (tiny_model, LORA),
    "lora, gpt2": (lambda: tiny_model("gpt2"), LORA),
    "lora, soft-cap": (lambda: tiny_model("gemma2"), LORA),
    "lora, recurrent": (lambda: tiny_model("mamba"), LORA),
    "lora, dense and experts": (lambda: tiny_model("qwen3_moe", num_hidden_layers=5), LORA),
    "lora, shared expert": (lambda: tiny_model("qwen2_moe", num_hidden_layers=3), LORA),
    "lora, gemma3": (lambda: multimodal("gemma3"), LORA),
    "lora, head": (tiny_model, LORA | {"target_modules": ["v_proj", "lm_head"]}),
    "lora, new stop, tied": (lambda: tiny_model(eos_token_id=EOS, tie_word_embeddings=True), LORA),
    "lora, new stop, untied": (lambda: tiny_model(eos_token_id=EOS), LORA),
}


@pytest.mark.slow
def test_what_is_saved_is_what_was_trained(project):
    cases, reported = [], {}
    for index, (name, (make, adapter)) in enumerate(SAVED.items()):
        model = make()
        base, output = save_model(model, project.folder / f"base{index}"), project.folder / f"run{index}"
        project.recipe |= {"base_model": str(base), "adapter": adapter, "output_dir": str(output)}
        project.run("train", *ON_TRAINING_ROWS, "optimizer.learning_rate=1e-2")
        before, after = project.metrics("eval", output)
        assert after["loss"] < before["loss"] - 0.05, name
        auto = "AutoModelForImageTextToText" if hasattr(model.config, "vision_config") else "AutoModelForCausalLM"
        cases.append((auto, adapter and str(base), str(output / "model")))
        reported[name] = after["loss"]
        assert END in json.loads((output / "model/generation_config.json").read_text())["eos_token_id"]
    reloaded = subprocess.run([sys.executable, "-c", RELOAD, json.dumps(ROWS), json.dumps(cases)], capture_output=True)
    assert reloaded.returncode == 0, reloaded.stderr.decode()
    assert b"missing adapter keys" not in reloaded.stderr
    assert dict(zip(SAVED, json.loads(reloaded.stdout), strict=True)) == pytest.approx(reported, rel=1e-5)


@pytest.mark.parametrize("adapter", [None, LORA])
def test_a_multimodal_model_keeps_its_architecture_and_its_vision_tower(project, adapter):
    base = save_model(multimodal("gemma3"), project.folder / "base")
    (base / "preprocessor_config.json").write_text("{}")
    project.recipe |= {"base_model": str(base), "adapter": adapter}
    said = project.run("train", "optimizer.weight_decay=0.1").stderr
    assert project.state()["layout"] == "tree"
    if adapter:
        assert all("language_model" in name for name in load_file(project.output / "model/adapter_model.safetensors"))
        return
    before, after = (load_file(folder / "model.safetensors") for folder in (base, project.output / "model"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) == ("language_model" not in name) for name in before)
    assert AutoConfig.from_pretrained(project.output / "model").architectures == ["Gemma3ForConditionalGeneration"]
    assert "vision_tower" in said and (project.output / "model/preprocessor_config.json").exists()


def test_the_run_folder(project):
    result = project.run("train", "data.eval=2", "trainer.epochs=2", "trainer.eval_every=4", "--json")
    steps, evaluations = project.metrics(), project.metrics("eval")
    assert [line["step"] for line in steps] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in evaluations] == [0, 4, 6]
    fields = {"split", "step", "loss", "grad_norm", "learning_rate", "scored_tokens", "computed_tokens", "seconds"}
    assert all(line.keys() == fields | {"tokens_per_second", "matrix_share", "idle_share"} for line in steps)
    dry = json.loads(project.run("preprocess", "data.eval=2", "--json").stdout)["train"]
    assert sum(line["scored_tokens"] for line in steps) == 2 * dry["trained_tokens"]
    assert sum(line["computed_tokens"] for line in steps) < 2 * dry["tokens"]
    assert json.loads(result.stdout)["eval"]["after"]["perplexity"] == math.exp(evaluations[-1]["loss"])
    state = project.state()
    assert (state["format_version"], state["status"], state["engine"], state["world_size"]) == (1, "finished", "ddp", 1)
    assert state["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]  # the tag of a build varies
    assert state["fingerprints"].keys() == {"data.train", "base_model"}


def test_the_saved_recipe_trains_the_same_run_again(project):
    project.recipe["adapter"] = LORA | {"dropout": 0.3}
    project.run("train", "trainer.precision=auto", "optimizer.schedule=wsd")
    first = project.output
    project.recipe = yaml.safe_load((first / "recipe.yaml").read_text())
    assert project.recipe["optimizer"]["learning_rate"] == project.state()["default_rate"] == 9.2e-4
    assert (project.recipe["trainer"]["micro_batch_tokens"], project.recipe["optimizer"]["decay"]) == ("auto", 0.2)
    assert project.recipe["trainer"]["precision"] != "auto"
    project.run("train", "output_dir=again")
    saved = "model/adapter_model.safetensors"
    assert (first / saved).read_bytes() == (project.folder / "again" / saved).read_bytes()


@pytest.mark.parametrize(("held_out", "words"), [("null", "billing\n"), ("test.jsonl", "exact_match")])
@pytest.mark.slow
def test_the_next_command_works(project, held_out, words):
    project.recipe |= {"adapter": LORA, "output_dir": "my run"}
    project.write_rows([{"text": "Hi", "category": "billing"}])
    project.write_rows([{"text": "Hello", "category": "billing"}], "test.jsonl")
    overrides = ["trainer.max_steps=40", "optimizer.learning_rate=1e-2", f"data.eval={held_out}", "--json"]
    command = shlex.split(json.loads(project.run("train", *overrides).stdout)["next"])
    assert words in ftcli(*command[1:], stdin="Hi\n").stdout


@pytest.mark.parametrize("budget", [1, 50, "auto"])
def test_at_learning_rate_zero_training_and_evaluation_give_the_stock_loss(project, llama_folder, budget):
    overrides = ["optimizer.learning_rate=0", "trainer.batch_size=99", f"trainer.micro_batch_tokens={budget}"]
    project.run("train", *ON_TRAINING_ROWS, *overrides)
    project.run("preprocess", "--dump", "dump.jsonl")
    rows = [json.loads(line)["sequences"][0] for line in (project.folder / "dump.jsonl").read_text().splitlines()]
    examples = [example(row["input_ids"], skip=row["weights"].index(1)) for row in rows]
    expected = stock_loss(AutoModelForCausalLM.from_pretrained(llama_folder), examples).item()
    assert [line["loss"] for line in project.metrics() + project.metrics("eval")] == pytest.approx([expected] * 3, 1e-6)


@pytest.mark.parametrize("adapter", [None, LORA])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.slow_after(2)
def test_everything_meant_to_train_moves_and_is_counted(project, llama_folder, adapter, precision):
    project.recipe["adapter"] = adapter
    name = "model/adapter_model.safetensors" if adapter else "model/model.safetensors"
    options = [f"trainer.precision={precision}", "trainer.activation_checkpointing=true"]
    project.run("train", *options, "optimizer.learning_rate=0", "output_dir=still")
    said = project.run("train", *options).stderr
    before, after = load_file(project.folder / "still" / name), load_file(project.output / name)
    assert not any(torch.equal(before[key], after[key]) for key in before)
    assert f"Training {sum(tensor.numel() for tensor in after.values()):,} of" in said
    assert project.state()["layout"] == "tree"


def test_small_updates_survive_bf16_and_the_model_is_saved_in_the_bases_type(project):
    project.recipe["base_model"] = str(save_model(tiny_model().bfloat16(), project.folder / "base"))
    project.write_rows(ROWS[:1])
    options = ["trainer.precision=bf16", "trainer.max_steps=100", "optimizer={learning_rate: 1e-4, schedule: constant}"]
    project.run("train", *options, "optimizer.warmup=0")
    saved = AutoModelForCausalLM.from_pretrained(project.output / "model")
    assert {tensor.dtype for tensor in load_file(project.output / "model/model.safetensors").values()} == {saved.dtype}
    assert saved.dtype == torch.bfloat16
    assert saved.model.layers[0].input_layernorm.weight.min().item() == pytest.approx(0.99, abs=0.004)
    for overrides, dtype in ([], torch.float32), (["trainer.save_dtype=fp16"], torch.float16):
        project.run("train", *overrides, "--overwrite")
        assert AutoModelForCausalLM.from_pretrained(project.output / "model").dtype == dtype


@pytest.mark.parametrize(
    "override",
    [
        "adapter.r=2",
        "adapter.alpha=4",
        "adapter.dropout=0.5",
        "adapter.target_modules=[v_proj]",
        "data.shuffle=false",
        "data.system=Hello",
        "data.train.limit=5",
        "preprocessing.chat_template=none",
        "preprocessing.global_max_sequence_length=24",
        "trainer.seed=1",
        "trainer.epochs=0.5",
        "optimizer.type=sgd",
        "optimizer.weight_decay=1",
        "optimizer.max_grad_norm=null",
        "optimizer.warmup=2",
        "optimizer.schedule=constant",
    ],
)
@pytest.mark.slow_after(4)
def test_a_key_takes_effect(project, override):
    project.recipe["adapter"] = LORA
    project.run("train")
    project.run("train", override, "output_dir=other")
    saved = "model/adapter_model.safetensors"
    assert (project.output / saved).read_bytes() != (project.folder / "other" / saved).read_bytes()


@pytest.mark.parametrize("case", ["unlisted", "zero", "known"])
def test_a_new_template_on_a_base_model_gets_one_bos_and_a_trained_stop_row(project, case):
    model = tiny_model(eos_token_id=EOS) if case == "unlisted" else tiny_model()
    if case == "zero":
        model.lm_head.weight.data[END] = 0
    base = save_model(model, project.folder / "base", toy_tokenizer(template=None))
    (project.folder / "chat.jinja").write_text(CHATML.removeprefix("{{ bos_token }}"))
    project.recipe |= {"base_model": str(base), "adapter": LORA, "preprocessing": {"chat_template": "chat.jinja"}}
    said = project.run("train").stderr
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), project.output / "model")
    moved = (tuned.merge_and_unload().lm_head.weight != model.lm_head.weight).any(1).nonzero().flatten().tolist()
    assert moved == ([] if case == "known" else [BOS, START, END])
    assert ("<|im_end|>" in said) == bool(moved)
    tokenizer = AutoTokenizer.from_pretrained(project.output / "model")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}])["input_ids"][:2] == [BOS, START]


def test_a_model_trained_without_a_template_is_saved_without_one(project):
    project.run("train", "preprocessing.chat_template=none")
    assert AutoTokenizer.from_pretrained(project.output / "model").chat_template is None


def test_a_fallback_and_a_missing_balancing_loss_are_said(project):
    project.recipe["base_model"] = str(save_model(shrunk_model("deepseek_v32"), project.folder / "base"))
    said = project.run("train").stderr
    assert "padded rows" in said and "indexed_attention" in said and "No router balancing loss" in said


def test_a_misspelt_lora_target_is_an_error(project):
    said = project.run("train", "adapter.target_modules=[q_proj, v_porj]", status=2).stderr
    assert "v_porj" in said and "Did you mean v_proj?" in said
    assert not project.output.exists()


def test_weights_missing_from_the_checkpoint_are_an_error(project):
    base = save_model(tiny_model(), project.folder / "base")
    tensors = load_file(base / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if name != "lm_head.weight"}, base / "model.safetensors")
    assert "lm_head.weight" in project.run("train", f"base_model={base}", status=2).stderr


def test_a_diverging_run_fails_without_logging_or_saving_a_nan(project):
    overrides = ["optimizer={type: sgd, learning_rate: 1e38, max_grad_norm: null}"]
    said = project.run("train", *overrides, status=1).stderr
    assert "Step 2" in said and "rows.jsonl:" in said and "learning_rate" in said
    assert [math.isfinite(line["loss"]) for line in project.metrics()] == [True]
    assert project.state()["status"] == "failed"
    assert not (project.output / "model").exists()


def test_another_run_is_replaced_only_on_request_and_only_by_one_that_starts(project):
    project.run("train")
    (project.output / "notes.txt").write_text("mine")
    before = project.metrics()
    assert "--overwrite" in project.run("train", "trainer.seed=1", status=2).stderr
    project.run("train", "adapter.target_modules=[nothing]", "--overwrite", status=2)
    assert "would delete" in project.run("train", "base_model=run/model", "--overwrite", status=2).stderr
    assert project.metrics() == before
    project.run("train", "trainer.max_steps=1", "--overwrite")
    assert len(project.metrics()) == 1
    assert (project.output / "notes.txt").read_text() == "mine"


def test_a_users_own_files_are_never_overwritten(project):
    assert "recipe.yaml" in project.run("train", "output_dir=.", "--overwrite", status=2).stderr
    assert "rows.jsonl" in project.run("train", "output_dir=rows.jsonl/run", status=2).stderr
    assert "not an earlier dump" in project.run("preprocess", "--dump", "rows.jsonl", status=2).stderr


@pytest.mark.parametrize(("adapter", "tied"), [(None, True), (LORA, True), (LORA, False)])
def test_new_special_tokens_are_trained_and_saved(project, adapter, tied):
    tokenizer = toy_tokenizer(template=None)
    model = tiny_model(vocab_size=len(tokenizer), tie_word_embeddings=tied, eos_token_id=EOS)
    base, new = save_model(model, project.folder / "base", tokenizer), ["<|turn|>", "<|done|>", "<label>"]
    (project.folder / "chat.jinja").write_text(CHATML.replace("im_start", "turn").replace("im_end", "done"))
    project.recipe |= {"base_model": str(base), "adapter": adapter, "preprocessing": {"chat_template": "chat.jinja"}}
    project.recipe["data"] |= {"completion": "<label>{category}", "eval": "rows.jsonl", "on_overlap": "keep"}
    assert "<|turn|>, <|done|>, which the tokenizer has no token for" in project.run("preprocess").stderr
    project.recipe["preprocessing"]["new_special_tokens"] = new
    project.run("train", "optimizer.learning_rate=1e-2")
    card = (project.output / "model/README.md").read_text().split("```python")[1].split("```")[0]
    exec(card.replace('folder = "."', 'folder = "run/model"'), loaded := {})
    model, tokenizer = loaded["model"], loaded["tokenizer"]
    turn, done, label = tokenizer.convert_tokens_to_ids(new)
    assert model.generation_config.eos_token_id[0] == done
    examples = []
    for row in ROWS:
        chat = [{"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = [label, *tokenizer.encode(row["category"], add_special_tokens=False), done]
        examples.append(example(prompt + answer, skip=len(prompt)))
    assert stock_loss(model, examples).item() == pytest.approx(project.metrics("eval")[-1]["loss"], rel=1e-5)
    merged = model.merge_and_unload() if adapter else model
    for rows in (merged.get_input_embeddings().weight[[turn, done, label]], merged.lm_head.weight[[done, label]]):
        assert torch.pdist(rows).min() > 0.01  # they all began as the mean


def test_template_arguments_take_effect_and_are_passed_on(project):
    (project.folder / "chat.jinja").write_text("{{ 'six' if think is false }}" + CHATML)
    project.recipe["preprocessing"] = {"chat_template": "chat.jinja", "chat_template_args": {"think": False}}
    assert project.report()["examples"][0]["sequences"][0][0]["text"].startswith("six")
    assert not project.report("preprocessing.chat_template_args.think='false'")["examples"][0]["sequences"][0][0][
        "text"
    ].startswith("six")
    assert (
        "Did you mean think?" in project.run("preprocess", "preprocessing.chat_template_args.thinks=1", status=2).stderr
    )
    project.run("train")
    assert "think: false" in (project.output / "model/README.md").read_text()
    assert "already finished" in project.run("train").stdout
