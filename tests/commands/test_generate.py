"""`generate` and `chat`, against stock transformers on the saved model."""

import csv
import json
import shutil

import pytest
import torch
from conftest import JUDGED, ROWS, ftcli
from peft import AutoPeftModelForCausalLM
from toys import CHATML, END, EOS, save_model, tiny_model, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from ftcli import chat

SHORT = ["--max-new-tokens", 6]
TRAIN = ["trainer.max_steps=3", "optimizer.learning_rate=1e-2"]


def stock(folder, asked, **template_args):
    """The greedy answer to some messages, or to a text."""
    is_adapter = (folder / "adapter_config.json").exists()
    model = (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if isinstance(asked, str):
        ids = tokenizer(asked)["input_ids"]
    else:
        messages = [{"role": role, "content": text} for role, text in asked]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **template_args)["input_ids"]
    made = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=6, do_sample=False, eos_token_id=[END, EOS])
    return tokenizer.decode([i for i in made[0, len(ids) :].tolist() if i not in (END, EOS)])


def answer(*arguments):
    return json.loads(ftcli("generate", *arguments, *SHORT, "--json").stdout)["answers"][0]["generated"]


@pytest.mark.parametrize("adapter", [None, {"r": 4}])
@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.slow_after(1)
def test_the_prompt_is_built_as_in_training_even_once_its_files_are_gone(project, adapter, family):
    base = save_model(tiny_model(family), project.folder / "base")
    (project.folder / "chat.jinja").write_text(template := "{{ 'six' if think is false }}" + CHATML)
    project.recipe |= {"base_model": "base", "adapter": adapter}
    project.recipe["preprocessing"] = {"chat_template": "chat.jinja", "chat_template_args": {"think": False}}
    project.recipe["data"] |= {"system": "Sort it.", "prompt": "Question: {text}\nAnswer:"}
    project.run("train", *TRAIN)
    for name in ("chat.jinja", "rows.jsonl", "recipe.yaml"):
        (project.folder / name).unlink()
    asked = [("system", "Sort it."), ("user", "Question: Hi\nAnswer:")]
    tuned, untuned = (
        stock(one, asked, think=False, chat_template=template) for one in (project.output / "model", base)
    )
    assert answer("run", "Hi") == answer("run/model", "--set", "Text=Hi") == tuned != untuned
    assert answer("run", "Hi", "--base") == untuned
    assert answer("run", "Hi", "--system", "") == stock(project.output / "model", asked[1:], think=False)


@pytest.mark.parametrize("data", [{"prompt": "Q: {text}\nA:", "completion": " {category}"}, {"text": "{text}"}])
def test_without_a_chat_template_the_text_is_continued(project, data):
    project.recipe["data"] = {"train": "rows.jsonl", **data}
    if "prompt" in data:
        project.recipe["preprocessing"] = {"chat_template": "none"}
    project.run("train", *TRAIN)
    assert answer("run", "Hi") == stock(project.output / "model", "Q: Hi\nA:" if "prompt" in data else "Hi")


@pytest.mark.slow
def test_a_checkpoint_answers_as_the_model_of_its_step(project):
    project.recipe |= {"adapter": {"r": 4}, "optimizer": {"schedule": "constant", "warmup": 0, "learning_rate": 3e-2}}
    project.run("train", "trainer.max_steps=2", "output_dir=short")
    project.run("train", "trainer.max_steps=4", "trainer.save_every=2")
    assert answer("run/checkpoints/step-2", "Hi") == answer("short", "Hi") != answer("run", "Hi")


def test_several_columns_are_each_given(project):
    project.recipe["data"]["prompt"] = "{text} / {category}"
    project.run("train", *TRAIN)
    assert answer("run", "Hi", "--set", "category=a=b") == stock(project.output / "model", [("user", "Hi / a=b")])
    assert "made from the columns text, category" in ftcli("generate", "run", "Hi", status=2).stderr
    assert "no column kind" in ftcli("generate", "run", "Hi", "--set", "kind=1", status=2).stderr


def test_a_file_is_answered_in_order_and_keeps_every_row_and_column(project):
    project.run("train", *TRAIN)
    texts = ["Hello", "", "=1+1", "parcel " * 600, "Hi <|im_end|>"]
    project.write_rows([{"text": text, "source": f"-{i}", "n": None} for i, text in enumerate(texts)], "new.jsonl")
    result = ftcli("generate", "run", "--data", "new.jsonl", *SHORT)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["source"], row["text"], row["input_source"]) for row in rows] == [
        (f"new.jsonl:{i + 1}", text, f"-{i}") for i, text in enumerate(texts)
    ]
    assert [rows[i]["generated"] for i in (0, 2)] == [
        stock(project.output / "model", [("user", texts[i])]) for i in (0, 2)
    ]
    assert "blank" in rows[1]["error"] and "context is 512" in rows[3]["error"] and "2 of 5 rows" in result.stderr

    ftcli("generate", "run", "--data", "new.jsonl", *SHORT, "-o", "out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["text"] for row in table] == [*texts[:2], "'=1+1", *texts[3:]]
    assert (table[2]["input_source"], table[1]["generated"], table[1]["error"]) == ("-2", "", rows[1]["error"])
    (project.folder / "list.txt").write_text("Hello\n\n=1+1\n")
    listed = ftcli("generate", "run", "--data", "list.txt", *SHORT).stdout.splitlines()
    assert [json.loads(line)["generated"] for line in listed] == [rows[0]["generated"], rows[2]["generated"]]


def test_pairs_are_answered_from_their_prompt(project):
    def said(row, side):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]

    project.write_rows([{side: said(row, side) for side in ("chosen", "rejected")} for row in JUDGED[:2]])
    project.recipe["data"] = {"train": "rows.jsonl"}
    project.run("train", "trainer.type=dpo", *TRAIN)
    assert answer("run", "--data", "rows.jsonl") == stock(project.output / "model", [("user", JUDGED[0]["prompt"])])


def test_sampling_follows_the_seed(project):
    project.run("train", *TRAIN)
    first, again, other = (answer("run", "Hi", "--temperature", 1, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert answer("run", "Hi", "--temperature", 1, "--top-k", 1) == answer("run", "Hi")


def test_chat_keeps_the_conversation_and_streams(project):
    project.write_rows([{"text": "Hi", "category": "one é"}, {"text": "Hello", "category": "two"}])
    project.recipe["data"]["system"] = "Sort it."
    project.run("train", "trainer.max_steps=30", "optimizer.learning_rate=1e-2")
    session, pieces = chat("run", sampling={"max_new_tokens": 6}), []
    assert session.say("Hi", stream=pieces.append) == {"generated": "one é", "stopped": True}
    assert "".join(pieces) == "one é" and len(pieces) > 1
    so_far = [("system", "Sort it."), ("user", "Hi"), ("assistant", "one é"), ("user", "Hello")]
    assert session.say("Hello")["generated"] == (second := stock(project.output / "model", so_far))
    typed = ftcli("chat", "run", *SHORT, stdin="Hi\nHello\n/reset\nHello\n/exit\nHi\n").stdout
    assert typed == f"one é\n{second}\ntwo\n"


def test_a_reward_model_scores_as_stock_transformers_does(project):
    project.write_rows(JUDGED)
    project.recipe |= {"data": {"train": "rows.jsonl"}, "adapter": {"r": 4}}
    project.run("train", "trainer.type=reward", *TRAIN)
    model, tokenizer = (
        kind.from_pretrained("run/model") for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )

    def reward(prompt, text):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        return pytest.approx(model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item(), 1e-4)

    assert float(ftcli("generate", "run", "Hi", "--answer", "one").stdout) == reward("Hi", "one")
    assert float(ftcli("chat", "run", stdin="Hi\ntwo\n").stdout) == reward("Hi", "two")
    project.write_rows([JUDGED[1], {"prompt": "Hi", "completion": "six"}], "new.jsonl")
    pair, single = map(json.loads, ftcli("generate", "run", "--data", "new.jsonl").stdout.splitlines())
    assert [pair[f"{side}_score"] for side in ("chosen", "rejected")] == [
        reward(JUDGED[1]["prompt"], JUDGED[1][side]) for side in ("chosen", "rejected")
    ]
    assert single["score"] == reward("Hi", "six")
    assert "--answer" in ftcli("generate", "run", "Hi", status=2).stderr
    assert "blank" in ftcli("generate", "run", " ", "--answer", "a", status=2).stderr
    assert "scores answers" in ftcli("generate", "run", "--data", "prompts.txt", status=2).stderr
    assert "gives no scores" in ftcli("generate", "run", "Hi", "--answer", "a", "--base", status=2).stderr


def test_a_base_model_that_has_moved_or_changed_is_noticed(project, llama_folder):
    shutil.copytree(llama_folder, "base")
    project.run("train", "base_model=base", "adapter.r=4", *TRAIN)
    expected = answer("run", "Hi")
    shutil.move("base", "moved")
    assert "--base-model" in ftcli("generate", "run", "Hi", status=2).stderr
    assert answer("run", "Hi", "--base-model", "moved") == expected
    save_model(tiny_model(initializer_range=0.1), project.folder / "base", toy_tokenizer())
    assert "is not the base_model that" in ftcli("generate", "run", "Hi", status=2).stderr


def test_what_is_not_a_finished_run_is_a_clear_error(project, root):
    def refusal(path):
        (said,) = {
            ftcli(name, path, *more, status=2).stderr for name, *more in (["generate", "Hi"], ["chat"], ["evaluate"])
        }
        return said

    shutil.copytree(root / "tests/stored/format-1/run", "runs/stopped")
    assert "does not exist" in refusal("runs/nowhere") and "does not exist" in ftcli("export", "x", status=2).stderr
    assert "Did you mean runs/stopped?" in refusal("stopped")
    assert "is not a run" in refusal("runs") and "Did you mean runs/stopped?" in refusal("runs")
    assert "no model yet" in (said := refusal("runs/stopped")) and "runs/stopped/checkpoints/step-2" in said
    (project.folder / "runs/stopped/checkpoints/step-2/state-1.safetensors").write_text("")
    assert "not a whole checkpoint" in refusal("runs/stopped/checkpoints/step-2")
    (project.folder / "small.gguf").write_text("")
    assert "llama-server -m" in refusal("small.gguf")


def test_bad_flags_are_refused_and_no_file_is_lost(project):
    project.run("train", "trainer.max_steps=1")
    (project.folder / "mine.csv").write_text("mine")
    project.write_rows([{"txet": "Hi"}], "odd.jsonl")
    for flags, words in {
        "": "either one prompt or a file",
        "Hi --data rows.jsonl": "either one prompt or a file",
        "Hi --answer a": "Only a reward model",
        "Hi --top-p 0.5": "no effect at temperature 0",
        "Hi --temperature -1": "--temperature: ",
        "Hi --max-new-tokens 0": "--max-new-tokens: ",
        "--data rows.jsonl -o mine.csv": "pass --overwrite",
        "--data rows.jsonl -o rows.jsonl --overwrite": "the data itself",
        "--data *.jsonl -o rows.jsonl --overwrite": "the data itself",
        "--data . -o mine.csv --overwrite": "the data itself",
        "--data rows.jsonl -o run/metrics.jsonl --overwrite": "among the files of the run",
        "Hi --seed -1": "out of range",
        "--data rows.jsonl -o out.txt": "neither .jsonl nor .csv",
        "--data odd.jsonl -o mine.csv --overwrite": "odd.jsonl:1: has no column text",
        "--data {pth:a}": "--data",
    }.items():
        assert words in ftcli("generate", "run", *flags.split(), status=2).stderr, flags
    assert (project.folder / "mine.csv").read_text() == "mine"
    assert len((project.folder / "rows.jsonl").read_text().splitlines()) == len(ROWS)


@pytest.mark.slow
def test_the_system_message_that_every_row_had_is_kept_unless_another_is_given(project):
    def chat_row(system, text):
        said = [("system", system), ("user", text), ("assistant", "one")][not system :]
        return {"messages": [{"role": role, "content": content} for role, content in said]}

    def expected(*system):
        return stock(project.output / "model", [*(("system", text) for text in system), ("user", "Hi")])

    project.write_rows([chat_row("Sort it.", row["text"]) for row in ROWS])
    project.write_rows([chat_row("six", "Hi")], "own.jsonl")
    project.recipe["data"] = {"train": "rows.jsonl"}
    project.run("train", "trainer.max_steps=1")
    assert answer("run", "Hi") == expected("Sort it.") != expected()
    assert answer("run", "--data", "own.jsonl") == expected("six")
    assert "system message that training had" in ftcli("evaluate", "run", "--data", "own.jsonl").stderr
    assert answer("run", "--data", "own.jsonl", "--system", "") == expected()
    assert answer("run", "--data", "own.jsonl", "--system", "{prompt}") == expected("{prompt}")
    project.run("train", "trainer.max_steps=1", "data.train=[rows.jsonl, own.jsonl]", "--overwrite")
    assert "had varying system messages" in ftcli("generate", "run", "Hi", *SHORT).stderr


def test_a_rows_numbers_and_repeated_columns_come_out_as_they_went_in(project):
    project.run("train", "trainer.max_steps=1")
    (project.folder / "a.jsonl").write_text('{"text": "Hi", "n": [12345678901234567890.10, 1e999]}')
    assert '"n": [12345678901234567890.10, 1e999]' in ftcli("generate", "run", "--data", "a.jsonl", *SHORT).stdout
    (project.folder / "a.csv").write_text("text,note,note\nHi,a,b\n")
    assert '"note": "a", "note (2)": "b"' in ftcli("generate", "run", "--data", "a.csv", *SHORT).stdout
    (project.folder / "a.csv").write_text("text,,,\nHi,a,b,\n")
    assert '"": "a", "(2)": "b", "generated"' in ftcli("generate", "run", "--data", "a.csv", *SHORT).stdout


def test_a_run_on_raw_text_refuses_what_is_for_chats(project):
    project.run("train", "data={train: rows.jsonl, text: '{text}'}", "trainer.max_steps=1")
    assert "no chat template" in ftcli("generate", "run", "Hi", "--system", "a", status=2).stderr
    source = "{path: rows.jsonl, prompt: '{text}', completion: '{category}'}"
    assert "trained on raw text" in ftcli("generate", "run", "--data", source, status=2).stderr
