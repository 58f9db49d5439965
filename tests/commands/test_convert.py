"""`init --from` and `--from-run`, and the hints for other tools' keys."""

import json
from pathlib import Path

import datasets
import pytest
import yaml
from conftest import JUDGED, ROWS, ftcli
from huggingface_hub import constants
from toys import toy_tokenizer

from ftcli import InputError, init, preprocess, validate
from ftcli.commands.init.convert.tokenised import rows_per_bin
from ftcli.observer import Observer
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
special_tokens: {pad_token: <pad>, eos_token: </s>}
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


def said(*turns):
    return [{"from": role, "value": text} for role, text in turns]


DATA = {
    "talk.jsonl": [{"conversations": said(("gpt", "Hi"), ("human", "one"))}],
    "desk.jsonl": [{"conversations": said(("client", "Hi"), ("clerk", "one"))}],
    "before.jsonl": [{"instruction": "Hi", "input": "six", "output": "one", "past": [["So", "two"]], "note": "x"}],
    "system.jsonl": [{"conversations": said(("human", "Hi"), ("gpt", "one")), "system": "Be brief."}],
    "ten.jsonl": [{"instruction": f"Q{i}", "output": "one", "split": i % 2} for i in range(10)],
    "plain.jsonl": [{"prompt": f"Q{i}", "completion": "one"} for i in range(10)],
    "long.jsonl": [{"text": "one two six " * 20, "instruction": "one two six " * 20}],
    "chats.jsonl": CHATS[:1],
}
SHAREGPT = {"file_name": "talk.jsonl", "formatting": "sharegpt"}
ENTRIES = {
    "mine": {"file_name": "alpaca.jsonl"},
    "past": {
        "file_name": "before.jsonl",
        "columns": {"prompt": "instruction", "response": "output", "history": "past"},
    },
    "swapped": SHAREGPT | {"tags": {"user_tag": "gpt", "assistant_tag": "human"}},
    "four": {"file_name": "ten.jsonl", "num_samples": 4},
    "thirty": {"file_name": "ten.jsonl", "num_samples": 30},
    "ten": {"file_name": "ten.jsonl"},
    "long": {"file_name": "long.jsonl"},
    "speaker": SHAREGPT | {"tags": {"role_tag": "speaker"}},
    "unnamed": SHAREGPT | {"file_name": "system.jsonl"},
    "v1.odd": {"file_name": "ten.jsonl", "columns": {"score": "split"}},
}
# The least that each tool needs. A test adds its data and its keys.
AX = "base_model: a/b\nsequence_len: 99\n"
LF = "model_name_or_path: a/b\nstage: sft\ndo_train: true\ndataset_dir: .\ncutoff_len: 99\n"
TR = "model_name_or_path: a/b\nmax_length: 99\n"
AX_TEN = AX + "datasets: [{path: ten.jsonl, type: {no_input_format: '{instruction}'}}]\n"
AX_CHAT = AX + "datasets:\n- path: desk.jsonl\n  type: chat_template\n  field_messages: conversations\n"
TR_TEN = TR + "dataset_name: plain.jsonl\n"
GRPO = TR_TEN + "reward_funcs: [think_format_reward]\n"
LU = LUDWIG.replace("prompt:", "#")
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 9))


class Warnings(Observer):
    def __init__(self):
        self.text = ""

    def warn(self, text):
        self.text += f"{text}\n"


@pytest.fixture
def files(project, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name, rows in DATA.items():
        project.write_rows(rows, name)
    project.write_rows(ALPACA, "alpaca.jsonl")
    Path("dataset_info.json").write_text(json.dumps(ENTRIES))
    Path("zero.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
    )
    Path("sets.yaml").write_text("mine: {path: alpaca.jsonl, converter: alpaca}")
    return project


def converted(config, data=None, **options):
    Path("theirs.yml").write_text(config)
    return init(data or ("alpaca.jsonl" if "llm" in config else None), config="theirs.yml", overwrite=True, **options)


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
    warned = " ".join(result.stderr.split())
    assert "loss_watchdog_threshold: the optimizer and its schedule run without this" in warned
    assert "special_tokens.eos_token: the tokenizer's token is used, and the tokenizer cannot be opened" in warned
    assert "sample_packing: trainer.batch_size is 6 rows, and should be the rows that fill 6 packed" in warned
    assert validate("theirs.ftcli.yaml").engine.offload == "all"
    Path("int8.yml").write_text(AXOLOTL.replace("load_in_4bit", "load_in_8bit").replace("qlora", "lora"))
    assert "fsdp cannot shard int8 weights" in ftcli("init", "--from", "int8.yml").stdout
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
        (AX_TEN + "loop: &loop [*loop]", "theirs.yml:4 cannot be read: it is nested over 32 deep"),
        (AX_TEN + "loop: &loop {<<: *loop}", "nested over 32 deep"),
        (AX_TEN + BOMB, "expands to over 20,000 values"),
        (AX_TEN + "new_in_a_later_version: 3", "new_in_a_later_version: not converted"),
        (AX_TEN + "dotted.key: 3", "dotted.key: not converted"),
        (AX_TEN + "s2_attention: true", "s2_attention: not converted"),
        (AX_TEN + "gptq: true", "GPTQ"),
        (AX_TEN.replace("a/b", "a/b-7B-AWQ"), "a/b-7B-AWQ is quantised as AWQ"),
        (AX_TEN.replace("}'}", "!r}'}"), "no_input_format: ftcli has no template for that"),
        (AX_TEN.replace("type:", "split: 'train[2:]', type:"), "datasets.0.split"),
        (AX_CHAT + "  num_workers: 2", "datasets.0.num_workers: not converted"),
        (AX_CHAT + "  roles_to_train: []", "roles_to_train"),
        (AX_CHAT + "  train_on_eos: last", "train_on_eos"),
        (AX_CHAT + "- {path: alpaca.jsonl, type: alpaca}", "chat template for each data set"),
        (AX_CHAT + "chat_template_jinja: '{{ messages }}'\nsequence_len: 1", "sequence_len: in ftcli"),
        (LF + "dataset: mine\nquantization_method: gptq", "GPTQ"),
        (LF + "dataset: mine,ten\nmix_strategy: interleave_over", "mix_strategy"),
        (LF + "dataset: mine\nignore_pad_token_for_loss: false", "ignore_pad_token_for_loss"),
        (LF + "dataset: speaker", "(dataset_info).speaker.tags.role_tag"),
        (LF + "dataset: unnamed", "leave out the column system"),
        (LF + "dataset: v1.odd", "(dataset_info).v1_odd.columns.score: not converted"),
        (TR_TEN + "label_smoothing_factor: 0.1", "label_smoothing_factor"),
        (GRPO + "loss_type: cispo", "loss_type: ftcli has no trainer.loss like cispo"),
        (GRPO + "max_completion_length: null", "max_completion_length"),
        (GRPO + "vllm_structured_outputs_regex: a+", "constrained sampling"),
        (LU + "preprocessing: {split: {type: datetime, column: day}}", "datetime split"),
    ],
)
def test_another_method_is_refused_and_nothing_is_written(files, config, words):
    Path("theirs.yml").write_text(config)
    with pytest.raises(InputError) as refusal:
        converted(config)
    assert words in str(refusal.value)
    assert not list(Path().glob("theirs.ftcli.*"))


def test_a_model_that_can_be_opened_is_judged_by_its_files(files, llama_folder):
    with pytest.raises(InputError, match=r"special_tokens\.eos_token: .* to <end>"):
        converted(AX_TEN + "special_tokens: {eos_token: <end>}", base_model=llama_folder)
    for name, settings in {"plain": {"quantization_config": {"quant_method": "gptq"}}, "before-awq": {}}.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps({"model_type": "llama"} | settings))
    assert validate(converted(AX_TEN, base_model="before-awq")).base_model.name.endswith("before-awq")
    with pytest.raises(InputError, match="quantised as GPTQ"):
        converted(AX_TEN, base_model="plain")
    with pytest.raises(InputError, match="--base-model: plain is quantised as GPTQ"):
        init("plain.jsonl", base_model="plain")


ASKED_AND_ANSWERED = "user\nHi<|im_end|>\n<|im_start|>assistant\n[one<|im_end|>]"


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (LF + "dataset: past", "assistant\n[two<|im_end|>]\n<|im_start|>" + ASKED_AND_ANSWERED),
        (LF + "dataset: swapped", ASKED_AND_ANSWERED),
        (AX_CHAT + "  roles: {user: [client], assistant: [clerk]}", ASKED_AND_ANSWERED),
        (AX + "datasets: [{path: before.jsonl, type: {format: '{input} {{note}} '}}]", "six {note} [one</s>]"),
        (AX + "datasets: [{path: ten.jsonl, type: {format: 'A {instruction}'}}]", "<s>Q0 [one</s>]"),
        (TR + "dataset_name: chats.jsonl\ncompletion_only_loss: true", "[<|im_start|>user"),
    ],
    ids=["history", "tags", "roles", "braces", "no input", "no completion"],
)
def test_the_same_text_is_trained(files, llama_folder, config, text):
    assert text in texts(converted(config, base_model=llama_folder))[0]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LF + "dataset: four", "data.train.limit=4"),
        (LF + "dataset: thirty", "data.train.weight=3.0"),
        (LF + "dataset: ten\nmax_samples: 3", "data.train.first=3 data.train.limit=None"),
        (LF.replace("sft", "pt") + "dataset: long\npacking: false", "preprocessing.split_documents=False"),
        (AX_TEN.replace("type:", "split: 'train[:20%]', type:"), "data.train.first=2"),
        (AX_TEN + "context_parallel_size: 2", "trainer.batch_size=2"),
        (AX_CHAT + "- {path: long.jsonl, type: completion}", "preprocessing.split_documents=True"),
        (AX + "pretraining_dataset: a/c\nmax_steps: 9", "data.train.streaming=True"),
        (TR_TEN + "max_length: null", "preprocessing.global_max_sequence_length=None"),
        (TR_TEN + "max_grad_norm: null", "optimizer.max_grad_norm=None"),
        (TR + "dataset_name: long.jsonl", "data.text={text} preprocessing.split_documents=False"),
        (TR + "dataset_name: a/c\ndesirable_weight: 2", "data.shuffle=False"),
        (GRPO + "shuffle_dataset: false", "data.shuffle=False"),
        (GRPO + "loss_type: cispo\nnum_iterations: 2\nepsilon_high: 5.0", "trainer.loss=cispo trainer.clip_high=4.0"),
        (GRPO + "lr_scheduler_type: cosine", "optimizer.schedule=cosine"),
        (GRPO + "shuffle_dataset: null", "data.shuffle=False"),
        (TR_TEN + "shuffle_dataset: false", "data.shuffle=True"),
        (
            TR + "datasets: [{path: plain.jsonl, fraction: 0.2}, {path: json, data_files: plain.jsonl, fraction: 0.4}]",
            "data.train.0.first=5 data.train.1.first=10 data.train.0.weight=1.0",
        ),
        (LU + "preprocessing: {sample_ratio: 0.5}", "data.train.limit=1"),
    ],
    ids=lambda value: value.splitlines()[-1][:40],
)
def test_the_same_rows_are_trained(files, config, expected):
    found = flattened(validate(converted(config.replace("desk", "system"), devices=4)))
    wanted = dict(pair.split("=") for pair in expected.split())
    assert {key: str(found[key]) for key in wanted} == wanted


def test_a_fixed_split_becomes_a_filter_for_each_side(files):
    data = validate(converted(LU + "preprocessing: {split: {type: fixed}}", "ten.jsonl")).data
    assert (data.train.where, data.eval.where) == ({"split": ["0"]}, {"split": {"min": "1", "max": "2"}})


def test_first_and_split_documents_cut_the_rows(files, llama_folder):
    assert texts(converted(AX_TEN.replace("type:", "split: 'train[:2]', type:"), base_model=llama_folder)) == [
        "<s>Q0[one</s>]",
        "<s>Q1[one</s>]",
    ]
    recipe = converted(TR + "dataset_name: long.jsonl\nmax_length: 8", base_model=llama_folder)
    train = preprocess(recipe)["train"]
    assert (train["tokens"], train["truncated"]) == (8, 1)
    assert (
        preprocess(recipe, ["preprocessing.split_documents=true", "preprocessing.overflow=drop"])["train"]["tokens"]
        > 60
    )


@pytest.mark.parametrize(
    "config",
    [
        AX_TEN + "sample_packing: true\nmicro_batch_size: 4",
        AX_TEN + "sample_packing: true\nmicro_batch_size: 4\nflash_attention: true",
        TR_TEN + "packing: true\nper_device_train_batch_size: 4",
        LF + "dataset: ten\nneat_packing: true\ntemplate: empty\nper_device_train_batch_size: 4",
        LF.replace("sft", "pt") + "dataset: ten\nper_device_train_batch_size: 4",
    ],
    ids=["axolotl", "joined", "trl", "neat", "pt"],
)
def test_a_packed_batch_becomes_the_rows_that_hold_as_many_tokens(files, llama_folder, config):
    recipe = converted(config, base_model=llama_folder, devices=1)
    train = preprocess(recipe)["train"]
    tokens_a_step = validate(recipe).trainer.batch_size * train["tokens"] / train["used"]
    assert tokens_a_step == pytest.approx(4 * 99, rel=0.08)


@pytest.mark.parametrize(
    ("lengths", "most", "rows"), [([60], None, 1), ([60, 40], None, 2), ([1], 20, 20), ([30], None, 3)]
)
def test_only_whole_rows_fill_a_packed_sequence(lengths, most, rows):
    assert rows_per_bin(lengths, 100, most) == pytest.approx(rows, rel=0.01)


def test_every_difference_in_the_recipes_comments_is_printed_too(files):
    warnings = Warnings()
    converted(LF + "dataset: mine\ntemplate: vicuna\nlr_scheduler_type: polynomial\nlog_level: info", observer=warnings)
    assert [line.partition(":")[0] for line in warnings.text.splitlines()] == [
        "lr_scheduler_type",
        "cutoff_len",
        "template",
    ]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["data.roles={user: [a]}"], "has no messages, so roles has no effect"),
        (["data.roles={user: [a], assistant: [A]}"], "lists a twice"),
        (["data.history=past"], "has no column past"),
        (["preprocessing.split_documents=false"], "no row is raw text"),
    ],
)
def test_a_data_key_that_would_do_nothing_is_an_error(project, overrides, words):
    assert words in project.run("preprocess", *overrides, status=2).output


@pytest.mark.parametrize(
    ("config", "data", "other", "key"),
    [
        (AX_CHAT + "  roles: {user: [client], assistant: [clerk]}", "desk.jsonl", "system.jsonl", "roles"),
        (LF + "dataset: past", "before.jsonl", "alpaca.jsonl", "history"),
    ],
    ids=["roles", "history"],
)
def test_a_run_reads_rows_with_or_without_its_roles_and_history(files, llama_folder, config, data, other, key):
    recipe = converted(config + "\nmax_steps: 1", base_model=llama_folder)
    ftcli("train", recipe, "output_dir=desk")
    for name in (data, other):
        ftcli("generate", "desk", "--data", name, "--max-new-tokens", 1, "--output", f"out-{name}")
        assert Path(f"out-{name}").read_text()
    assert getattr(validate(init(data, from_run="desk")).data, key) == getattr(validate(recipe).data.train, key)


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


def test_from_run_reads_the_columns_that_the_new_rows_share_with_the_run(project):
    project.run("train", "trainer.max_steps=1")  # on the columns text and category
    answers = {"chosen": "one", "rejected": "two"}
    for row, trainer, completion in [
        (answers, "dpo", None),
        (answers | {"category": "six"}, "dpo", None),
        ({"category": "six", "label": True}, "kto", "{category}"),
        ({"category": "six", "other": "two"}, "sft", "{category}"),
        ({"response": "six"}, "sft", None),
    ]:
        project.write_rows([{"text": "Hi"} | row], "new.jsonl")
        recipe = validate(init("new.jsonl", from_run="run", overwrite=True))
        assert (recipe.trainer.type, recipe.data.prompt, recipe.data.completion) == (trainer, "{text}", completion)
    project.write_rows([{"mr": "Hi"} | answers], "new.jsonl")
    assert "Give --prompt COLUMN." in ftcli("init", "new.jsonl", "--overwrite", status=2).stderr
    assert validate(init("new.jsonl", columns={"prompt": "mr"}, overwrite=True)).trainer.type == "dpo"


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
