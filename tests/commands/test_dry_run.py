"""What the dry run finds in the data, and the awkward and the published files that it must read."""

import json
from pathlib import Path

import pytest
from conftest import ROWS
from reading import BYTES, TEMPLATES
from toys import save_model, tiny_model

from ftcli import validate
from tests.data.encode.test_templates import FOLDER as TEMPLATES_FOLDER

AWKWARD = Path(__file__).parents[1] / "awkward"
PUBLISHED = Path(__file__).parents[3] / "shared/data"


def targets(dump):
    sequences = [sequence for row in dump for sequence in row["sequences"]]
    trained = [[i for i, weight in zip(*s.values(), strict=True) if weight] for s in sequences]
    return [BYTES.decode(ids).removesuffix("<|im_end|>") for ids in trained]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("labels-that-look-missing.csv", ["None", "NA", "null", "0"]),
        ("codes.csv", ["007", "010", "1.10"]),
        ("excel-semicolon.csv", ["livraison", "facturation", "compte"]),
        ("title-above-header.csv", ["shipping", "billing", "account"]),
        ("mixed-types.jsonl", ["42", "007", "2026-01-05", "2.50"]),
    ],
)
def test_awkward_files(project, name, expected):
    assert targets(project.dump(f"data.train={AWKWARD / name}")) == expected
    assert project.report(f"data.train={AWKWARD / name}")["train"]["read"] == len(expected)


@pytest.mark.parametrize("command", ["validate", "preprocess", "train"])
def test_awkward_faults(project, command):
    assert (
        "broken-line-4.jsonl:4:" in project.run(command, f"data.train={AWKWARD}/broken-line-4.jsonl", status=2).stderr
    )
    project.recipe["data"] = {"train": str(AWKWARD / "unknown-role.jsonl")}
    assert "unknown-role.jsonl:2: conversations[0] has the role narrator" in project.run(command, status=2).stderr


def test_the_awkward_accents_and_the_awkward_recipe(project):
    first = project.dump(f"data.train={AWKWARD}/excel-semicolon.csv")[0]["sequences"][0]
    assert "Où est mon colis, s'il vous plaît ?" in BYTES.decode(first["input_ids"])
    result = project.run("validate", AWKWARD / "three-mistakes.yaml", "--json", status=2)
    problems = [(p["line"], p["suggestion"]) for p in json.loads(result.stdout)["recipes"][1]["problems"]]
    meant = ["learning_rate", "adamw", "preprocessing.global_max_sequence_length"]
    assert problems == [(line, f"Did you mean {name}?") for line, name in enumerate(meant, 7)]


def test_the_awkward_special_token_stays_text(project):
    path = AWKWARD / "special-token-in-text.jsonl"
    ((sequence,),) = (row["sequences"] for row in project.dump(f"data.train={path}"))
    assert sequence["input_ids"].count(BYTES.convert_tokens_to_ids("<|im_end|>")) == 2  # those of the template
    assert f"user\n{json.loads(path.read_text())['text']}<|im_end|>" in BYTES.decode(sequence["input_ids"])


def test_bad_rows_are_listed_together_or_skipped_and_counted(project):
    lines = [json.dumps(row) for row in ROWS]
    lines[2], lines[5], lines[7] = "{", '{"text": "q"}', '{"text": "\\ufdd0", "category": "a"}'
    (project.folder / "rows.jsonl").write_text("\n".join(lines))
    said = project.run("preprocess", status=2).stderr
    assert all(
        words in said for words in ("jsonl:3: is not valid", "jsonl:6: has no column category", "jsonl:8:", "3 rows")
    )
    report = project.report("data.on_error=skip")
    assert [report["train"][key] for key in ("read", "used", "dropped")] == [11, 8, {"bad row": 3}]
    assert "3 of 11 train rows dropped: bad row (rows.jsonl:3: is" in project.run("train", "data.on_error=skip").stderr
    project.run("validate", "data.on_error=skip")


def test_a_file_of_bad_rows_is_given_up_on_early(project):
    project.write_rows(ROWS[:1] + [{"text": "q"}] * 1500)
    said = project.run("preprocess", status=2).stderr
    assert "At least 499 rows are bad" in said and len(said.splitlines()) == 7


def test_rows_over_the_limit_are_listed_when_that_is_an_error(project):
    project.write_rows([*ROWS, {"text": "Hi", "category": "one " * 99}])
    overrides = ["preprocessing={global_max_sequence_length: 60, overflow: error}", "data.on_error=skip"]
    length = len(project.dump()[-1]["sequences"][0]["input_ids"])
    assert f"rows.jsonl:12 has {length} tokens" in project.run("preprocess", *overrides, status=2).stderr


def test_duplicates_conflicts_and_leaks_are_found_and_training_says_so_too(project):
    project.write_rows([*ROWS, ROWS[0], ROWS[0], ROWS[4] | {"category": "other"}])
    project.write_rows([{"text": "new", "category": "one"}, ROWS[7] | {"category": "other"}], "test.jsonl")
    project.recipe["data"]["on_overlap"] = "keep"
    report = project.report("data.eval=test.jsonl")
    assert (report["train"]["duplicates"], report["train"]["conflicting"], report["eval"]["also_trained"]) == (2, 1, 1)
    places = ["rows.jsonl:12 and rows.jsonl:1;", "rows.jsonl:14 and rows.jsonl:5", "also trained (test.jsonl:2)"]
    assert [place in warning for place, warning in zip(places, report["warnings"], strict=True)] == [True] * 3
    said = project.run("train", "data.eval=test.jsonl").stderr
    assert all(warning in said for warning in report["warnings"])


def test_what_is_normal_for_the_data_is_only_in_the_dry_runs_report(project):
    rows = [{"id": i, "question": f"Describe {i // 2}", "answer": f"It is number {i}."} for i in range(24)]
    project.write_rows([*rows, rows[0]])
    project.recipe["data"] = {"train": "rows.jsonl"}
    report = project.report()
    phrases = ["leaves out the columns id", "1 train rows repeat", "12 train rows give another answer"]
    assert [phrase in note for phrase, note in zip(phrases, report["notes"], strict=True)] == [True] * 3
    assert not report["warnings"]
    dry_run, training = project.run("preprocess"), project.run("train")
    for phrase in phrases:
        assert phrase in dry_run.stdout and phrase not in dry_run.stderr + training.stdout + training.stderr


@pytest.mark.parametrize(
    ("trainer", "answers", "phrase"),
    [
        ({"type": "sft"}, 2, "1 train rows label an earlier row's text differently"),
        ({"type": "grpo", "rewards": ["exact_match"]}, 12, "1 train rows give another answer"),
    ],
)
def test_two_labels_or_two_right_answers_for_a_prompt_are_a_warning(project, trainer, answers, phrase):
    rows = [{"question": f"Question {i}", "answer": str(i % answers)} for i in range(12)]
    project.write_rows([*rows, rows[0] | {"answer": "1"}])
    project.recipe |= {"data": {"train": "rows.jsonl"}, "trainer": trainer}
    report = project.report()
    assert phrase in report["warnings"][0] and not report["notes"]


def test_the_cost_of_the_limit_and_the_value_that_keeps_99_percent(project):
    project.write_rows([{"text": "Hi", "category": "one" + " two" * count} for count in range(200)])
    whole = [len(row["sequences"][0]["input_ids"]) for row in project.dump()]
    train = project.report("preprocessing.global_max_sequence_length=150")["train"]
    assert train["lost_tokens"] == sum(max(0, length - 150) for length in whole)
    assert train["length_for_99_percent"] == whole[197]
    assert [sum(b["from"] <= min(n, 150) <= b["to"] for n in whole) for b in train["histogram"]] == [
        b["rows"] for b in train["histogram"]
    ]
    assert sum(b["rows"] for b in train["histogram"]) == 200


@pytest.mark.parametrize("system", ["null", "xq" * 60], ids=["short rows", "a carried prefix"])
def test_the_tokens_that_it_says_will_be_computed_are_those_that_training_computes(project, system):
    overrides = ["data.train.weight=1.5", "trainer.micro_batch_tokens=60", f"data.system={system}"]
    epoch = project.report(*overrides)["epoch"]
    project.run("train", *overrides)
    assert epoch["exact"] and epoch["computed_tokens"] == sum(line["computed_tokens"] for line in project.metrics())
    assert epoch["computed_tokens"] < epoch["stored_tokens"]


def test_show_takes_a_place(project):
    (project.folder / "a.csv").write_text('text,category\n"two\nlines",one\nblank,\nlast,' + "six " * 200)
    project.recipe["data"]["train"] = "a.csv"
    assert "lines<|im_end|>" in project.run("preprocess", "--show", "a.csv:3").stdout
    assert "a.csv:4 (train, dropped: no answer)" in project.run("preprocess", "--show", "./a.csv:4").stdout
    assert project.run("preprocess", "--show", "a.csv:5").stdout.count("six") == 200
    for place, words in ("a.csv:9", "no row at line 9"), ("b.csv:2", "They are a.csv"), ("-1", "neither a count"):
        assert words in project.run("preprocess", f"--show={place}", status=2).stderr


def test_sources_mix_with_their_own_templates_weights_and_limits(project):
    (project.folder / "old").mkdir()
    project.write_rows([{"q": str(i), "category": "old"} for i in range(20)], "old/rows.jsonl")
    (project.folder / "book.txt").write_text("one two six\n" * 40)
    project.recipe["data"]["train"] = [
        {"path": "rows.jsonl", "weight": 2},
        {"path": "old/rows.jsonl", "prompt": "{q}", "limit": 9},
        {"path": "book.txt", "text": "{text}"},
    ]
    overrides = ["preprocessing.global_max_sequence_length=50", "data.train.1.limit=5"]
    train, dump = project.report(*overrides)["train"], project.dump(*overrides)
    windows = len(dump[-1]["sequences"])
    counts = [(s["read"], s["used"], s["per_epoch"], *s["shapes"]) for s in train["sources"]]
    assert counts == [(11, 11, 22, "templates"), (20, 5, 5, "templates"), (1, 1, windows, "raw text")] and windows > 3
    assert (train["read"], train["used"], train["dropped"], len(dump)) == (32, 17, {"over the row limit": 15}, 17)
    assert dump[11]["source"].startswith("old/rows.jsonl:") and dump[0]["source"].endswith("0/rows.jsonl:1")
    project.run("train", *overrides)
    trained = [source["trained_tokens"] for source in train["sources"]]
    assert sum(line["scored_tokens"] for line in project.metrics()) == trained[0] + sum(trained)
    assert "already finished" in project.run("train", *overrides).stdout
    assert "data.train.1.limit was 5 and is 9" in project.run("train", overrides[0], status=2).stderr


def test_one_long_document_is_held_out_by_windows(project):
    (project.folder / "book.txt").write_text("".join(f"line {i}\n" for i in range(300)))
    project.recipe |= {"data": {"train": "book.txt"}, "preprocessing": {"global_max_sequence_length": 40}}
    whole, report = project.report()["train"], project.report("data.eval=0.1")
    assert report["eval"]["examples"] == round(whole["examples"] / 10) and not report["chat_template"]
    assert report["train"]["trained_tokens"] + report["eval"]["trained_tokens"] == whole["trained_tokens"]


def test_a_recognised_shape_says_which_columns_it_leaves_out(project):
    project.write_rows([{"question": "q", "choices": ["a", "b"], "answer": "a"}])
    project.recipe["data"] = {"train": "rows.jsonl"}
    result = project.run("preprocess")
    assert "rows.jsonl: question and answer" in result.stdout and "leaves out the columns choices" in result.stderr


def test_names_from_the_data_are_printed_as_text(project):
    name = "[bold]\x1b[2J\u202e"
    project.write_rows([{"prompt": "q", "completion": "a", f"{name}x": 1}], f"{name}.jsonl")
    project.recipe["data"] = {"train": [f"{name}.jsonl"] * 2}
    said = project.run("preprocess").output
    assert "[bold]\\x1b[2J\\u202e" in said and "\x1b" not in said and "\u202e" not in said


@pytest.fixture
def published(project, smol_tokenizer):
    if not PUBLISHED.is_dir():
        pytest.skip("the public data is not here")
    base = save_model(tiny_model(max_position_embeddings=8192), project.folder / "base", smol_tokenizer)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"vocab_size": len(smol_tokenizer), "eos_token_id": 2}))
    (base / "generation_config.json").unlink()
    project.recipe["base_model"] = str(base)
    return project


@pytest.mark.parametrize(
    ("path", "shape", "rows"),
    [
        ("banking77/train.csv", "templates", 10003),
        ("gsm8k/train.jsonl", "question and answer", 5000),
        ("openai_cookbook/toy_chat_fine_tuning.jsonl", "messages", 5),
        ("polite_dpo", "Alpaca", 1100),
        ("tinyshakespeare", "raw text", 1),
        ("openai_cookbook/drone_training.jsonl", "messages", 103),
        ("glaive_toolcall", "ShareGPT", 300),
    ],
)
@pytest.mark.slow
def test_public_data_preprocesses_as_published(published, path, shape, rows):
    published.recipe["data"] = {"train": str(PUBLISHED / path)} | (TEMPLATES if shape == "templates" else {})
    if "drone" in path or "toolcall" in path:
        assert "which the chat template cannot express" in published.run("preprocess", status=2).stderr
        published.recipe["preprocessing"] = {"chat_template": str(TEMPLATES_FOLDER / "qwen2_5.jinja")}
    train = published.report()["train"]
    assert (train["read"], train["used"], train["sources"][0]["shapes"]) == (rows, rows, {shape: rows})


def test_only_rows_that_are_used_are_held_out(project):
    project.write_rows([{"text": f"Question {i}", "category": "" if i % 4 else "one"} for i in range(100)])
    report = project.report("data.eval=10")
    assert (report["eval"]["read"], report["eval"]["used"], report["train"]["used"]) == (10, 10, 15)


def test_a_key_for_chats_is_an_error_on_raw_text(project):
    (project.folder / "book.txt").write_text("one\ntwo\n")
    project.recipe["data"] = {"train": "book.txt"}
    assert "no effect on raw text" in project.run("preprocess", "preprocessing.train_on=last_answer", status=2).stderr
    assert "two" in project.run("preprocess", "--show", "book.txt:2").stdout


def test_empty_brackets_after_a_list_of_messages_are_an_answer(project):
    project.write_rows(
        {"prompt": [{"role": "user", "content": "Cities?"}], "completion": a} for a in ('["Oslo"]', "[]")
    )
    assert targets(project.dump("data={train: rows.jsonl}")) == ['["Oslo"]', "[]"]


def test_a_column_in_pythons_spelling_gets_advice_that_works(project):
    project.write_rows([{"task": "Translate", "items": [{"src": "chat"}], "category": "cat"}])
    project.recipe["data"]["prompt"] = "{task}: {items[0].src}"
    assert "write {items.0.src}" in project.run("preprocess").output
    project.recipe["data"]["prompt"] = "{items[0].src}"
    assert '"{items.0.src}"' in project.run("validate", status=2).stderr
    project.recipe["data"]["prompt"] = "{task}: {items.0.src}"
    assert "Translate: chat" in project.run("preprocess").output


def test_a_prompt_that_shows_the_answer_is_warned_about_and_can_be_made_literal(project):
    project.write_rows([{"text": "6 x 7", "answer": "42"}])
    project.recipe["data"] |= {"prompt": "{text} in \\boxed{answer}", "completion": "{answer}"}
    assert "write {literal.answer}" in project.run("preprocess").output
    project.recipe["data"]["prompt"] = "{text} in \\boxed{literal.answer}"
    said = project.run("preprocess").output
    assert "6 x 7 in \\boxed{answer}" in said and "shown the answer" not in said
    project.write_rows([{"text": "6 x 7", "answer": "42", "literal": {"answer": "red"}}])
    assert "6 x 7 in \\boxedred" in project.run("preprocess").output


def test_tools_must_name_a_column_that_some_row_has(project):
    project.write_rows([{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}])
    project.recipe["data"] = {"train": "rows.jsonl", "messages": "messages", "tools": "toolz"}
    assert "no row has a column toolz" in project.run("validate", status=2).stderr


@pytest.mark.parametrize("key", ["trainer.eval_every", "trainer.save_every", "optimizer.decay"])
def test_a_count_of_steps_beyond_the_runs_end_is_warned_about(project, key):
    said = project.run("preprocess", "data.eval=2", "optimizer.schedule=wsd", f"{key}=50").output
    assert f"{key} is 50 steps, but the run has only 3" in said


def test_an_override_may_set_one_item_of_a_list_or_end_in_yaml(project):
    assert validate(project.save(), ["optimizer.betas.1=0.95"]).optimizer.betas == (0.9, 0.95)
    assert "error" not in project.run("validate", "output_dir=runs/a.yaml").output
