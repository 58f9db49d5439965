"""`init` writes a recipe that is valid and reads the right columns, or says what it needs to know."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from conftest import JUDGED, ROWS, ftcli

from ftcli import init, validate
from ftcli.commands.init.writing import shipped

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "one"}]
ROUTED = [{"id": i, "Team": f"team {i % 2}", "Message (raw)": f"Question {i}"} for i in range(20)]
UNCLEAR = [{"german": f"Frage {i}", "english": f"Question {i}"} for i in range(20)]
TEMPLATES = {"prompt": "{text}", "completion": "{category}"}


def written(path):
    recipe = yaml.safe_load(Path(path).read_text())
    return recipe["trainer"]["type"], {
        key: value for key, value in recipe["data"].items() if key not in ("train", "eval")
    }


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        (ROWS, "", ("sft", TEMPLATES)),
        (ROUTED, "", ("sft", {"prompt": "{message_raw}", "completion": "{Team}"})),
        ([{"text": "Hi", "label": 1}] * 3, "", ("sft", {"prompt": "{text}", "completion": "{label}"})),
        ([{"messages": CHAT}], "", ("sft", {})),
        (
            [{"instruction": "Hi", "input": "", "output": "one"}],
            "--system Be:{brief!}",
            ("sft", {"system": "Be:{brief!}"}),
        ),
        ([{"text": "A story."}], "", ("sft", {})),
        (JUDGED, "", ("dpo", {})),
        (JUDGED, "--trainer reward", ("reward", {})),
        ([{"prompt": "Hi", "completion": "one", "label": True}], "", ("kto", {})),
        (UNCLEAR, "--prompt GERMAN --completion english", ("sft", {"prompt": "{german}", "completion": "{english}"})),
        (UNCLEAR, "--text {german}={english}", ("sft", {"text": "{german}={english}"})),
        (ROWS, "--trainer grpo", ("grpo", TEMPLATES)),
        (ROWS, "--trainer gkd --teacher a/b", ("gkd", TEMPLATES)),
        ([{"prompt": "Hi"}], "--trainer gkd --teacher a/b", ("gkd", {})),
        ([{"prompt": "Hi"}], "--trainer grpo --reward json", ("grpo", {})),
    ],
)
def test_the_trainer_and_the_columns_are_found(project, rows, flags, expected):
    project.write_rows(rows)
    ftcli("init", "rows.jsonl", *flags.split())
    assert written("rows.yaml") == expected
    validate("rows.yaml")
    first, *rest = (text := Path("rows.yaml").read_text()).splitlines()
    jsonschema.validate(yaml.safe_load(text), json.loads(Path(first.partition("$schema=")[2]).read_text()))
    assert len(rest) < 16 and max(map(len, rest)) <= 88


def test_it_does_not_guess_and_writes_nothing(project):
    project.write_rows(UNCLEAR, "unclear.jsonl")
    project.write_rows([{"text": f"Story {i}", "origin": "web" * (i % 2) + "."} for i in range(20)], "stories.jsonl")
    project.write_rows([{"theme": f"{i % 3}" * 20, "story": f"Story {i}"} for i in range(20)], "long.jsonl")
    project.write_rows([{"topic": f"{i % 3}", "response": f"Story {i}"} for i in range(20)], "topics.jsonl")
    for flags, words in {
        "long.jsonl": "cannot tell",
        "topics.jsonl": "cannot tell",
        ". --prompt text --completion category": "from outside that folder",
        "unclear.jsonl": "Give --prompt COLUMN --completion COLUMN",
        "stories.jsonl": "or --text COLUMN",
        "unclear.jsonl --trainer dpo --prompt german": "Give --chosen COLUMN --rejected COLUMN.",
        "unclear.jsonl --prompt germen": "Did you mean german?",
        "unclear.jsonl --prompt {germen} --completion english": "data.prompt: unclear.jsonl:1: has no column germen",
        "rows.jsonl --trainer gkd": "--teacher",
        "rows.jsonl --trainer ppo": "one of sft",
        "rows.jsonl --base-model ./nowhere": "does not exist",
        "rows.jsonl -o rows.jsonl --overwrite": "End it with .yaml",
        "row.jsonl": "Did you mean rows.jsonl?",
        "--example dop": "They are adamw",
        "rows.jsonl --example dpo": "either data or an example",
    }.items():
        assert words in ftcli("init", *flags.split(), status=2).stderr, flags
    assert not [*project.folder.glob("*.yaml"), *project.folder.glob("*.json")]


def test_it_asks_on_a_terminal(project):
    project.write_rows(UNCLEAR)
    ours, theirs = pty.openpty()
    os.write(ours, b"French\n1\nEnglish\n")
    subprocess.run([sys.executable, "-m", "ftcli", "init", "rows.jsonl"], stdin=theirs, stderr=theirs, check=True)
    assert b"german: Frage 0" in os.read(ours, 9999)
    assert written("rows.yaml") == ("sft", {"prompt": "{german}", "completion": "{english}"})


def test_a_folders_test_split_is_the_evaluation_and_paths_start_from_the_recipe(project):
    Path("my data").mkdir()
    Path("my data/train.csv").write_text("Tickets;\n\ntext;category\nHi;one\n")
    project.write_rows(ROWS * 50, "my data/test.jsonl")
    recipe = validate(init("my data", output="recipes/first.yaml"))
    assert (recipe.data.train.path, recipe.data.eval.limit) == (str(project.folder / "my data/train.csv"), 500)
    assert str(project.folder) not in Path("recipes/first.yaml").read_text()
    project.write_rows([{"text": "Hi"}], "my data/test.jsonl")
    assert validate(init("my data", output="unlabelled.yaml")).data.eval is None
    assert init("my data/train.csv") == Path("my_data.yaml")
    assert validate(init("{path: my data/train.csv, separator: ;}", output="b.yaml")).data.train.separator == ";"


def test_a_lora_run_that_is_long_enough_races_its_learning_rate(project):
    def rate(rows, **flags):
        project.write_rows([{"text": f"Question {i}", "category": "one"} for i in range(rows)])
        return validate(init("rows.jsonl", output="raced.yaml", overwrite=True, **flags)).optimizer.learning_rate

    assert [rate(2000), rate(3000), rate(3000, trainer="grpo")] == [None, "auto", None]


def test_rows_with_tool_calls_get_a_template_that_the_default_model_can_show_them_in(project):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "track", "arguments": {"id": 1}}}]}
    project.write_rows([{"messages": CHAT}, {"messages": [CHAT[0], call]}], "calls.jsonl")
    project.write_rows([{"messages": CHAT}], "plain.jsonl")
    templates = [validate(init(name)).preprocessing.chat_template for name in ("calls.jsonl", "plain.jsonl")]
    assert templates == ["chatml_tools", "auto"]


def test_the_reward_follows_the_answers(project):
    for answer, reward in (("4", "math"), ("So #### 4", "math"), ("12/3/2020", "exact_match")):
        project.write_rows([{"question": "Which?", "answer": answer}])
        assert validate(init("rows.jsonl", trainer="grpo", overwrite=True)).trainer.rewards[0].type == reward


def test_a_users_files_are_kept(project):
    for name, flags in (("rows.yaml", ["rows.jsonl"]), ("dpo.yaml", ["--example", "dpo"])):
        Path(name).write_text("mine")
        assert "--overwrite" in ftcli("init", *flags, status=2).stderr and Path(name).read_text() == "mine"
        ftcli("init", *flags, "--overwrite")
        assert Path(name).read_text() != "mine"


def test_every_shipped_recipe_is_valid_once_it_is_copied(project, root, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for uv
    assert len(shipped()) == len(list(root.glob("recipes/**/*.yaml")))
    trainers = {validate(init(example=name, output=f"copies/{name}.yaml")).trainer.type for name in shipped()}
    assert trainers == {"sft", "dpo", "kto", "reward", "gkd", "grpo"}
