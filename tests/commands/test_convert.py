"""`init --from` and `--from-run`, and the hints for other tools' keys."""

import json
from pathlib import Path

import pytest
import yaml
from conftest import JUDGED, ROWS, ftcli
from toys import toy_tokenizer

from ftcli import init, preprocess, validate
from ftcli.recipe.load import flattened

ALPACA = [{"instruction": "Hi", "input": "six", "output": "one"}, {"instruction": "So", "input": "", "output": "two"}]
CHATS = [
    {"messages": [{"role": "user", "content": row["text"]}, {"role": "assistant", "content": "one"}]} for row in ROWS
]
AXOLOTL = """
base_model: a/b
adapter: qlora
load_in_4bit: true
lora_r: 4
lora_alpha: 8
lora_target_linear: true
datasets: [{path: alpaca.jsonl, type: alpaca}]
val_set_size: 0.5
micro_batch_size: 2
gradient_accumulation_steps: 3
learning_rate: 2e-5
optimizer: paged_adamw_8bit
evals_per_epoch: 4
saves_per_epoch: 2
special_tokens: {pad_token: <pad>, eos_token: <end>}
fsdp: [full_shard]
fsdp_config: {offload_params: true}
wandb_project:
sample_packing: true
loss_watchdog_threshold: 5
"""
LLAMA_FACTORY = """
model_name_or_path: a/b
stage: sft
do_train: true
dataset: mine
dataset_dir: .
template: qwen3
lora_rank: 4
mask_history: true
gradient_accumulation_steps: 2
deepspeed: zero.json
overwrite_output_dir: true
"""
LLAMA_FACTORY_V1 = """
model: a/b
train_dataset: sets.yaml
peft_config: {name: lora, r: 4}
dist_config: {name: fsdp2}
global_batch_size: 6
"""
TRL = """
model_name_or_path: a/b
dataset_name: a/sums
reward_funcs: [accuracy_reward]
num_generations: 4
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
num_processes: 1
epsilon: 0.3
max_steps: 100
save_steps: 0.25
use_peft: true
"""
LUDWIG = """
model_type: llm
base_model: a/b
adapter: {type: lora, init_lora_weights: pissa}
prompt: {template: 'Do {__task__} to {__sample__} as {{"a": 1}}', task: that}
input_features: [{name: instruction, type: text}]
output_features: [{name: output, type: text}]
trainer: {type: finetune, gradient_accumulation_steps: 4, learning_rate_scheduler: {warmup_fraction: 0.01}}
"""
EXPECTED = {
    AXOLOTL: "trainer.batch_size=12 trainer.seed=42 optimizer.type=adamw optimizer.learning_rate=2e-05 "
    "optimizer.warmup=0.03 base_model.quantization=nf4 engine.type=fsdp preprocessing.overflow=drop "
    "preprocessing.global_max_sequence_length=512 preprocessing.chat_template=none data.eval.hold_out=0.5",
    LLAMA_FACTORY: "trainer.batch_size=32 trainer.epochs=3.0 adapter.alpha=8.0 optimizer.learning_rate=5e-05 "
    "optimizer.schedule=linear optimizer.warmup=0 engine.zero_stage=2 engine.offload=optimizer "
    "preprocessing.train_on=last_answer preprocessing.global_max_sequence_length=2048",
    LLAMA_FACTORY_V1: "trainer.batch_size=6 adapter.alpha=16.0 engine.type=fsdp optimizer.weight_decay=0.01 "
    "optimizer.schedule=constant data.train.prompt={instruction}{input}",
    TRL: "trainer.type=grpo trainer.batch_size=4 trainer.group_size=4 trainer.save_every=25 "
    "trainer.rewards.0.type=math trainer.sampling.max_new_tokens=512 optimizer.learning_rate=1e-06 adapter.dropout=0.0",
    LUDWIG: "trainer.batch_size=8 trainer.epochs=100.0 trainer.early_stopping=5 adapter.r=8 adapter.dropout=0.05 "
    "optimizer.max_grad_norm=0.5 optimizer.schedule=constant optimizer.learning_rate=0.001 data.eval.hold_out=0.3",
}


@pytest.fixture
def files(project):
    project.write_rows(ALPACA, "alpaca.jsonl")
    Path("dataset_info.json").write_text(json.dumps({"mine": {"file_name": "alpaca.jsonl"}}))
    Path("zero.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    )
    Path("sets.yaml").write_text("mine: {path: alpaca.jsonl, converter: alpaca}")
    return project


def converted(config, **options):
    Path("theirs.yml").write_text(config)
    return init("alpaca.jsonl" if "llm" in config else None, config="theirs.yml", overwrite=True, **options)


def texts(recipe):
    shown = preprocess(
        recipe,
        [
            "data.eval=null",
            "trainer.eval_every=null",
            "trainer.keep_best=null",
            "trainer.early_stopping=null",
            "base_model.quantization=null",
        ],
    )
    return [
        "".join(f"[{s['text']}]" if s["trained"] else s["text"] for s in one["sequences"][0])
        for one in shown["examples"]
    ]


@pytest.mark.parametrize("config", EXPECTED, ids=["axolotl", "llama-factory", "v1", "trl", "ludwig"])
def test_a_config_gets_its_tools_defaults_and_batch_and_every_key_is_accounted_for(files, config):
    path = converted(config, devices=2)
    found = flattened(validate(path))
    expected = dict(pair.split("=") for pair in EXPECTED[config].split())
    assert {key: str(found[key]) for key in expected} == expected
    account = path.read_text().partition("# Converted from")[2]
    assert all(key in account for key in yaml.safe_load(config))


def test_what_is_not_supported_is_warned_of_with_its_reason(files):
    Path("theirs.yml").write_text(AXOLOTL)
    result = ftcli("init", "--from", "theirs.yml")
    assert "special_tokens.eos_token, optimizer, loss_watchdog_threshold" in result.stderr
    assert validate("theirs.ftcli.yaml").engine.offload == "all"
    Path("int8.yml").write_text(AXOLOTL.replace("load_in_4bit", "load_in_8bit").replace("qlora", "lora"))
    assert "only nf4 under plain LoRA is sharded" in ftcli("init", "--from", "int8.yml").stdout
    trainer = validate("theirs.ftcli.yaml").trainer
    assert (trainer.eval_every, trainer.save_every) == ("0.25 epochs", "0.5 epochs")


def test_each_tools_way_of_building_a_prompt_is_kept(files, llama_folder):
    first, second = texts(converted(AXOLOTL, base_model=llama_folder))
    assert first.endswith("request.\n\n### Instruction:\nHi\n\n### Input:\nsix\n\n### Response:\n[one</s>]")
    assert second.endswith("request.\n\n### Instruction:\nSo\n\n### Response:\n[two</s>]") and "an input" not in second
    first, second = texts(
        converted(LLAMA_FACTORY.replace("deepspeed", "#") + "cutoff_len: 99", base_model=llama_folder)
    )
    assert "user\nHi\nsix<|im_end|>" in first and "user\nSo<|im_end|>" in second
    assert texts(converted(LUDWIG, base_model=llama_folder))[0] == '<s>Do that to Hi as {"a": 1}[one</s>]'
    files.write_rows(CHATS)
    whole = texts(
        converted("model_name_or_path: a/b\ndataset_name: rows.jsonl\nmax_length: 99", base_model=llama_folder)
    )[0]
    assert whole == "<s>[" + toy_tokenizer().apply_chat_template(CHATS[0]["messages"], tokenize=False)[3:-1] + "]"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (AXOLOTL + "rl: ebft", "rl: ftcli has no ebft trainer"),
        (AXOLOTL.replace("type: alpaca", "type: mine.load"), "Python code"),
        (LLAMA_FACTORY + "finetuning_type: oft", "no oft tuning"),
        (LLAMA_FACTORY.replace("dataset: mine", "dataset: other"), "has no other"),
        (LLAMA_FACTORY.replace("do_train", "export_dir"), "does not train"),
        (LUDWIG.replace("type: lora", "type: ia3"), "no ia3 adapter"),
        (AXOLOTL + "micro_batch_size: [1]", "is not of the kind"),
        ("- a list", "is not a training config"),
        ("a: [", "cannot be read"),
    ],
)
def test_another_method_is_refused_and_nothing_is_written(files, config, words):
    Path("theirs.yml").write_text(config)
    assert words in ftcli("init", "--from", "theirs.yml", status=2).stderr
    assert not Path("theirs.ftcli.yaml").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("saves_per_epoch=2", "0.5 epochs"),
        ("evals_per_epoch=4", "0.25 epochs"),
        ("output_features=a", "data.completion"),
        ("overwrite_output_dir=true", "--overwrite"),
        ("do_train=true", "ftcli train"),
        ("special_tokens=a", "new_special_tokens"),
        ("data.train.type=alpaca", "the data format is found from the columns"),
    ],
)
def test_another_tools_key_leads_to_what_takes_its_place(project, override, words):
    assert words in project.run("validate", override, status=2).output


def test_from_run_carries_the_adapter_and_the_templates_and_a_recipe_without_them_is_warned(project):
    project.run("train", "adapter.r=2", "data.system=Sort it.", "data.prompt=Ticket: {text}", "trainer.max_steps=1")
    project.write_rows(JUDGED, "pairs.jsonl")
    path = init("pairs.jsonl", from_run="run")
    recipe = validate(path)
    assert (recipe.trainer.type, recipe.adapter.path) == ("dpo", project.output / "model")
    assert (recipe.data.system, recipe.data.prompt) == ("Sort it.", "Ticket: {prompt}")
    assert not any("was trained with" in warning for warning in preprocess(path)["warnings"])
    warnings = preprocess(path, {"data.system": None, "data.prompt": None})["warnings"]
    assert any("was trained with another system message and prompt template" in warning for warning in warnings)


def test_a_guess_is_shown_and_long_repeated_text_is_never_taken_for_a_class(project):
    rows = [
        {"mr": f"name[The Mill], eatType[pub], area[riverside], n[{i % 4}]", "ref": f"A pub, number {i}. " * 4}
        for i in range(40)
    ]
    project.write_rows(rows)
    assert "Guessed that mr is the prompt and ref the answer" in (said := ftcli("init", "rows.jsonl").stderr)
    assert "the answer: A pub, number 0" in said
    project.write_rows([{"meaning": row["mr"], "sentence": row["ref"]} for row in rows], "other.jsonl")
    assert "cannot tell" in ftcli("init", "other.jsonl", status=2).stderr
    project.write_rows([{"traj": row["messages"], "reward": i % 2} for i, row in enumerate(CHATS)], "logs.jsonl")
    assert "--messages traj" in ftcli("init", "logs.jsonl", status=2).stderr
