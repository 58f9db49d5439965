"""`init --from` on Unsloth's scripts and notebooks, which are read and never run."""

import json
from pathlib import Path

import pytest
from test_convert import Warnings, files, texts  # noqa: F401
from test_convert_swift import assert_has, converted

from ftcli import InputError, validate

pytestmark = pytest.mark.usefixtures("files")

MODEL = """
import unsloth
from unsloth import FastLanguageModel as Fast
limit = 33 * 3
model, tok = Fast.from_pretrained("unsloth/a-bnb-4bit", max_seq_length=limit, token="s3cret")
model = Fast.get_peft_model(model, r=4)
"""
CHAT = """
rows = load_dataset("json", data_files="chats.jsonl", split="train")
def render(batch):
    return {"text": [tok.apply_chat_template(one, tokenize=False).removeprefix("<s>") for one in batch["messages"]]}
rows = rows.map(render, batched=True)
"""
FORM = """
FORM = "Q: {} ({}) {{x}} A: {answer}"
def fill(batch):
    lines = []
    for task, detail, answer in zip(batch["instruction"], batch["input"], batch["output"]):
        lines.append(FORM.format(task, detail, answer=answer) + tok.eos_token)
    return {"text": lines}
rows = load_dataset("json", data_files="alpaca.jsonl")["train"].map(fill, batched=True)
"""
TURNS = """
def render(row):
    turns = [{"role": "user", "content": f"Do {row['prompt']}"}, {"role": "assistant", "content": row["completion"]}]
    row["text"] = tok.apply_chat_template(turns, tokenize=False)
    return row
rows = load_dataset("json", data_files="plain.jsonl", split="train").map(render)
"""
PLAIN = 'rows = load_dataset("json", data_files="plain.jsonl", split="train")\n'
TRAINER = "trainer = SFTTrainer(model=model, train_dataset=rows, args=SFTConfig(max_steps=9, fp16=not has_bf16()))\n"
ANSWERS = "trainer = train_on_responses_only(trainer)\n"
SCRIPT = MODEL + CHAT + TRAINER


def notebook(*cells):
    listed = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "Let's train."}, *listed]})


def test_a_notebook_gets_unsloths_defaults_and_nothing_in_it_is_run_or_kept():
    skipped = "if False:\n    model, tok = Fast.from_pretrained('other')\nopen('ran', 'w')"
    magics = "%%capture\nif online():\n    !pip install a \\\n  b\n%env A=1"
    cells = magics, "%%bash\necho it's", MODEL, skipped, CHAT, TRAINER + "trainer.train()", "model.merge()\nnot python"
    warnings = Warnings()
    path = converted(notebook(*cells), "a.ipynb", observer=warnings)
    assert_has(
        path,
        "base_model.name=unsloth/a-bnb-4bit base_model.quantization=nf4 adapter.r=4 adapter.alpha=16.0 "
        "trainer.batch_size=8 trainer.seed=3407 trainer.precision=auto optimizer.type=adamw_8bit optimizer.warmup=0.1 "
        "optimizer.learning_rate=5e-05 optimizer.weight_decay=0.001 preprocessing.global_max_sequence_length=99",
    )
    assert "from_pretrained.token" in path.read_text()
    assert "s3cret" not in path.read_text() + warnings.text
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "trained"),
    [
        (SCRIPT, "<s>[<|im_start|>user"),
        (SCRIPT + "model.train()\n" + ANSWERS + "trainer.train()", "assistant\n[one<|im_end|>]"),
        (MODEL + FORM + TRAINER, "<s>[Q: Hi (six) {x} A: one</s>]"),
        (MODEL + TURNS + TRAINER + ANSWERS, "user\nDo Q0<|im_end|>\n<|im_start|>assistant\n[one<|im_end|>]"),
        (MODEL + PLAIN + TRAINER, "<s>Q0[one</s>]"),
    ],
    ids=["everything", "responses", "format", "turns", "completion"],
)
def test_the_same_text_is_trained(llama_folder, text, trained):
    assert trained in texts(converted(text, "a.py", base_model=llama_folder))[0]


IN_MAIN = "def main():\n" + "".join(f"    {line}\n" for line in SCRIPT.splitlines())
PICTURES = """
def talk(row):
    asked = [{"type": "text", "text": "Read:"}, {"type": "image", "image": row["scan"]}]
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": row["words"]}]}
rows = [talk(row) for row in load_dataset("a/scans", split="train")]
SFTTrainer(model, train_dataset=rows, data_collator=UnslothVisionDataCollator(model, tok))
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (IN_MAIN + "if __name__ == '__main__':\n    main()", "trainer.max_steps=9"),
        (
            SCRIPT.replace("token=", "load_in_4bit=False, token="),
            "base_model.name=unsloth/a base_model.quantization=None",
        ),
        (SCRIPT.replace("SFTConfig", "TrainingArguments"), "trainer.seed=42 optimizer.type=adamw optimizer.warmup=0"),
        (
            SCRIPT.replace("max_steps=9", "**dict(max_steps=5), max_length=7"),
            "preprocessing.global_max_sequence_length=99",
        ),
        (
            MODEL + PLAIN + "rows = rows.shuffle().select(range(6)).train_test_split(0.5)['train']\n" + TRAINER,
            "data.train.limit=6 data.eval.hold_out=0.5",
        ),
        (MODEL + PICTURES, "data.train.prompt=Read:<image> data.train.images=scan trainer.train_vision=tower"),
    ],
    ids=["main", "16 bits", "transformers", "length", "split", "images"],
)
def test_a_setting_means_what_it_means_in_unsloth(text, expected):
    assert_has(converted(text, "a.py"), expected)


def test_a_scripts_rewards_are_to_be_moved_to_a_file_that_does_not_train():
    text = SCRIPT + PLAIN + "def short(completions, **rest): ...\n"
    text += "GRPOTrainer(model, train_dataset=rows, reward_funcs=[short], args=GRPOConfig(num_generations=4))"
    with pytest.raises(InputError, match="Choose one with --trainer"):
        converted(text, "a.py")
    Path("a_rewards.py").write_text("def short(completions, **rest): return [0.0 for _ in completions]")
    warnings = Warnings()
    path = converted(text, "a.py", trainer="grpo", observer=warnings)
    assert_has(path, "trainer.batch_size=2 trainer.beta=0.001 trainer.loss=dapo")
    assert validate(path).trainer.rewards[0].function.endswith("a_rewards.py:short")
    assert "to a_rewards.py" in warnings.text and "trains the model before this" in warnings.text


def test_given_data_stands_for_rows_that_only_python_could_make():
    text = MODEL + "rows = make_rows()\n" + TRAINER
    assert_has(converted(text, "a.py", "chats.jsonl"), "preprocessing.train_on=everything")
    assert_has(converted(text + ANSWERS, "a.py", "chats.jsonl"), "preprocessing.train_on=answers")


FORMATS = "way to run the function that formats the rows"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import trl", "does not import unsloth"),
        (MODEL, "makes no trainer"),
        (MODEL + "def (", "a.py, line 7: this cannot be read as Python"),
        (SCRIPT.replace("r=4", "r=options.rank"), "line 6: get_peft_model.r is known only by running"),
        (SCRIPT.replace("* 3", "\nlimit = 7"), "max_seq_length is known only by running"),
        (SCRIPT.replace("* 3", "\nif big(): limit = 33"), "max_seq_length is known only by running"),
        (SCRIPT.replace("r=4", "**load()"), "arguments of get_peft_model cannot be read"),
        (SCRIPT.replace("r=4", "layers_to_transform=[1]"), "get_peft_model.layers_to_transform: not converted"),
        (SCRIPT + "if wanted():\n    " + ANSWERS, "whether train_on_responses_only is called"),
        (SCRIPT + "trainer.args.learning_rate = 1", "way to run trainer.args.learning_rate"),
        (MODEL + "tok.add_tokens(['a'])" + CHAT + TRAINER, "way to run tok.add_tokens"),
        (SCRIPT + "for p in model.parameters():\n    p.requires_grad = False", "way to run p.requires_grad"),
        (MODEL + CHAT + "rows = rows.filter(good)\n" + TRAINER, "line 12: ftcli has no way to run filter()"),
        (MODEL + FORM.replace("format(task", "format(task.strip()") + TRAINER, FORMATS),
        (MODEL + FORM.replace("({})", "({:>9})") + TRAINER, FORMATS),
        (MODEL + FORM.replace("        lines.", "        if not detail: continue\n        lines.") + TRAINER, FORMATS),
        (
            MODEL + FORM.replace("        lines.", "        if not detail: detail = 'no'\n        lines.") + TRAINER,
            FORMATS,
        ),
        (MODEL + FORM + TRAINER + ANSWERS, "find the responses in text"),
        (MODEL + "a = 'xx'\n" + "a = [a, a]\nb = a\n" * 60 + "def f(): f()\nf()", "makes no trainer"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_only_running_would_tell_is_refused_with_its_place(text, words):
    with pytest.raises(InputError) as refusal:
        converted(text, "a.py")
    assert words in str(refusal.value)
    assert "s3cret" not in str(refusal.value)
    assert not list(Path().glob("a.ftcli.*"))


def test_a_broken_notebook_is_refused_with_its_cell():
    with pytest.raises(InputError, match="cell 3, line 2: this cannot be read as Python"):
        converted(notebook(MODEL, "a = 1\nb = (]"), "a.ipynb")
    with pytest.raises(InputError, match="is not a notebook"):
        converted(SCRIPT, "a.ipynb")
