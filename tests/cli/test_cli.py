"""`validate` and `preprocess`, as a script or a person sees them."""

import json
import os
import subprocess
import sys

import pytest
from conftest import ROWS
from toys import save_model, tiny_model, toy_tokenizer


@pytest.mark.parametrize("arguments", [["--help"], ["validate", "recipe.yaml"]])
def test_quick_commands_import_nothing_heavy(project, arguments):
    project.save()
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ftcli", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "huggingface_hub"}


def test_validate_reports_on_every_recipe(project):
    (project.folder / "bad.yaml").write_text("base_model: a/b\ndata: {train: gone.csv}\n")
    result = project.run("validate", "bad.yaml", "absent.yaml", "trainer.seed=3", "--json", status=2)
    good, bad, absent = json.loads(result.stdout)["recipes"]
    assert [good["valid"], bad["valid"], absent["valid"]] == [True, False, False]
    assert [(p["file"], p["line"], p["key"]) for p in bad["problems"]] == [("bad.yaml", 2, "data.train")]
    assert "bad.yaml:2: data.train:" in result.stderr


def test_every_row_is_used_or_dropped_by_name(project):
    extra = [("Hi", ""), ("", "one"), ("parcel " * 99, "one"), ("Hi", "one " * 99)]
    project.write_rows(ROWS + [{"text": text, "category": answer} for text, answer in extra])
    overrides = ["preprocessing.global_max_sequence_length=60", "data.eval={path: rows.jsonl, limit: 1}"]
    overrides.append("data.on_overlap=keep")
    result = project.run("preprocess", *overrides, "--json", "--dump", "dump.jsonl")
    report = json.loads(result.stdout)
    dropped = {"no answer": 1, "no prompt": 1, "prompt fills the length limit": 1}
    assert [report["train"][key] for key in ("read", "used", "truncated", "dropped")] == [15, 12, 1, dropped]
    assert [report["eval"][key] for key in ("read", "used", "dropped")] == [15, 1, {"over the row limit": 14}]
    assert (report["steps"], report["train"]["lengths"]["max"]) == (3, 60)
    dump = [json.loads(line) for line in (project.folder / "dump.jsonl").read_text().splitlines()]
    assert [row["source"] for row in dump] == [f"rows.jsonl:{line}" for line in [*range(1, 12), 15]]
    for said in (result.stderr, project.run("train", *overrides).stderr):
        assert "1 of 15 train rows truncated to the length limit (rows.jsonl:15)" in said
        assert "1 of 15 train rows dropped: no answer (rows.jsonl:12)" in said


@pytest.mark.parametrize(("value", "held"), [("0.25", 10), ("6", 6), ("{hold_out: 0.5, limit: 4}", 4), ("1", 2)])
def test_held_out_prompts_are_never_trained(project, value, held):
    project.write_rows([{"text": f"Question {i % 20}", "category": str(i)} for i in range(40)])
    report = json.loads(project.run("preprocess", f"data.eval={value}", "--json", "--dump", "dump.jsonl").stdout)
    assert (report["train"]["read"], report["eval"]["used"]) == (40 - held, held)
    lines = [int(json.loads(line)["source"].split(":")[1]) for line in (project.folder / "dump.jsonl").open()]
    assert len({line % 20 for line in lines}) == (40 - held) / 2


@pytest.mark.parametrize("opening", [[("assistant", "Hello")], [("user", "Hi"), ("assistant", "Hello")]])
def test_chats_that_all_open_alike_can_be_held_out(project, opening):
    chats = [[*opening, ("user", f"Question {i}"), ("assistant", "one")] for i in range(40)]
    project.write_rows([{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats])
    project.recipe["data"] = {"train": "rows.jsonl", "eval": 0.1}
    assert json.loads(project.run("preprocess", "--json").stdout)["eval"]["used"] == 4


def test_a_hold_out_that_cannot_come_near_its_size_is_an_error(project):
    project.write_rows([{"text": f"Question {i % 2}", "category": str(i)} for i in range(40)])
    assert "share a prompt" in project.run("preprocess", "data.eval=2", status=2).stderr


def test_examples_show_what_is_trained_without_colour_and_print_data_as_text(project):
    project.write_rows([{"text": "[red]\x1b[2J :smile:", "category": "one"}])
    shown = project.run("preprocess").stdout
    assert "[red]\\x1b[2J :smile:<|im_end|>\n<|im_start|>assistant\n⟦one<|im_end|>⟧" in shown
    assert "\x1b" not in shown


def test_the_dry_run_needs_no_weights_and_defaults_to_the_models_context(project):
    base = save_model(tiny_model(max_position_embeddings=77), project.folder / "base")
    (base / "model.safetensors").unlink()
    assert json.loads(project.run("preprocess", "base_model=base", "--json").stdout)["max_sequence_length"] == 77
    assert "could not be loaded" in project.run("train", "base_model=base", status=2).stderr


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train=row.jsonl", "Did you mean rows.jsonl?"),
        ("data.prompt={txet}", "Did you mean text?"),
        ("base_model=./nowhere", "does not exist"),
        ("preprocessing.global_max_sequence_length=4", "No train rows are left"),
        ("preprocessing.global_max_sequence_length=9999", "Write 512 or less"),
        ("data.eval=11", "nothing to train on"),
    ],
)
@pytest.mark.parametrize("command", ["preprocess", "train"])
def test_bad_input_is_a_short_message_and_status_2(project, command, override, words):
    result = project.run(command, override, "--json", status=2)
    assert words in result.stderr and words in json.loads(result.stdout)["error"]
    assert len(result.stderr.splitlines()) == 2


def test_a_tokenizer_that_does_not_belong_to_the_model(project):
    save_model(tiny_model(vocab_size=100), project.folder / "small", toy_tokenizer())
    assert "no embedding" in project.run("preprocess", "base_model=small", status=2).stderr
    tiny_model().save_pretrained(project.folder / "bare")
    assert "tokenizer" in project.run("preprocess", "base_model=bare", status=2).stderr


@pytest.mark.slow
def test_the_dry_run_prints_on_a_terminal_that_has_only_ascii(project):
    project.write_rows([{"text": "Café", "category": "one"}])
    command = [sys.executable, "-m", "ftcli", "preprocess", project.save()]
    shown = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert b"Caf\\xe9" in shown and b"[[one<|im_end|>]]" in shown
