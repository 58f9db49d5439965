"""Shaping the rows: where, map, the hold-out, duplicates, shortened prompts, a file of tools, and rows in memory."""

import json
import shutil
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from conftest import ON_TRAINING_ROWS, ROWS, ftcli
from toys import toy_tokenizer

from ftcli import InputError, Observer, evaluate, generate, preprocess, train, validate
from ftcli.build.data import prepare
from ftcli.data.formats import shaping
from ftcli.data.records import Record
from ftcli.recipe.data import Source
from ftcli.recipe.shaping import comparable

LOGS = [
    {
        "text": f"Question {i}",
        "category": i % 3,
        "reward": [1, 1.0, 0, None][i % 4],
        "meta": {"language": ["en", "de", "fr"][i % 3]},
    }
    for i in range(24)
]
TOOLS = [{"name": "find", "description": "Finds a parcel", "parameters": {"type": "object", "properties": {}}}]


def lines(split):
    return [int(example.source.rpartition(":")[2]) - 1 for example in split]


def prepared(project, *overrides):
    return prepare(validate(project.save(), overrides), Observer())[1]


def texts(project, *overrides):
    return [toy_tokenizer().decode(example.sequences[0].ids) for example in prepared(project, *overrides).train]


@pytest.mark.parametrize(
    ("where", "keeps"),
    [
        ("{reward: 1}", lambda row: row["reward"] == 1),
        ("{reward: null}", lambda row: row["reward"] is None),
        ("{reward: {min: 0.5}, category: {max: 1}}", lambda row: row["reward"] == 1 and row["category"] <= 1),
        ("{meta.language: [en, de]}", lambda row: row["meta"]["language"] != "fr"),
        ("{Reward: {not: [0, null]}, meta.language: {not: en}}", lambda row: row["reward"] and row["category"]),
    ],
)
def test_where_keeps_the_rows_that_python_would_and_counts_the_rest(project, where, keeps):
    project.write_rows(LOGS)
    expected = [index for index, row in enumerate(LOGS) if keeps(row)]
    assert lines(prepared(project, f"data.train.where={where}").train) == expected
    report = project.report(f"data.train.where={where}", "data.train.limit=4")
    assert report["train"]["dropped"] == {
        "left out by where": 24 - len(expected),
        "over the row limit": len(expected) - 4,
    }
    assert report["train"]["used"] == 4 and not report["warnings"]


@pytest.mark.parametrize(
    ("unwanted", "written", "other"),
    [
        ("pii", ["en", "pii"], ["en"]),
        ("pii", '["pii", "en"]', "[]"),
        ("pii", "['en', 'PII']", "['happiness']"),
        ("pii", "['en' 'pii']", "['en' 'de']"),
        ("7", [3, 7.0], [3, 77]),
        ("no", "No ", "Not yet"),
        ("gel\u00f6scht", "gelo\u0308scht", "geloscht"),
        ("null", [], ["en"]),
    ],
)
def test_where_finds_a_value_however_it_is_stored(project, unwanted, written, other):
    project.write_rows([row | {"tags": written if i % 2 else other} for i, row in enumerate(ROWS[:4])])
    assert lines(prepared(project, f"data.train.where={{tags: {{not: {unwanted}}}}}").train) == [0, 2]
    assert lines(prepared(project, f"data.train.where={{tags: {unwanted}}}").train) == [1, 3]


def test_not_finds_a_tag_among_others_and_may_be_optional(project):
    project.write_rows([ROWS[0] | {"tags": tags} for tags in ("en, pii", "1,000", "en|1", "happiness")])
    where = "data.train.where={tags: {not: [pii, 1]}, language: {not: xx, optional: true}}"
    assert lines(prepared(project, where).train) == [1, 3]


def test_where_compares_each_of_its_values_once_whatever_the_rows(project, monkeypatch):
    compared = []
    monkeypatch.setattr(shaping, "comparable", lambda text: compared.append(text) or comparable(text))
    source = Source(path="rows.jsonl", where={"user": {"not": [f"user {i}" for i in range(0, 1000, 2)]}})
    records = [(0, Record("rows.jsonl", i, {"user": f"user {i}"})) for i in range(1000)]
    assert sum(is_kept for _, _, is_kept in shaping.selected(source, records)) == 500 and len(compared) == 1500


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train.where={meta.language: es}", "meta.language is en (80), de (80), fr (80)"),
        ("data.train={path: rows.jsonl, where: {meta.language: EN}, match: exact}", "keeps none"),
        ("data.train.where={meta.language: {not: french}}", "excludes no row"),
        ("data.train.where={meta: {not: fr}}", "excludes no row"),
        ("data.train.where={meta.language: {not: [en, french]}}", "no row's meta.language is french"),
        ("data.train.where={meta.language: [en, french]}", "is french, so that value in where selects no row"),
        ("data.train.match=exact", "has no effect without where"),
        ("data.train.where={rewad: {not: 0}}", "Did you mean reward?"),
        ("data.train.where={text: {min: 1}}", "rows.jsonl:1: text is Question 0, and where compares it as a number"),
        ("data.train.where={not: {reward: 0}}", "Put it under the column"),
        ("data.train.where={reward: {above: 0}}", "min, max or not"),
        ("data.map={category: {0: billing, 1: shipping}}", "rows.jsonl:3: category is 2, which is not mapped"),
        ("data.map={categry: {0: billing}}", "no row has a column categry"),
        ("data.map={category: nowhere.csv}", "nowhere.csv cannot be read"),
        ("data.map={category: {1: one, 1.0: two}}", "two texts for 1.0"),
        ("data.eval={hold_out: 4, group_by: task}", "no row has a value in a column task"),
        ("preprocessing.keep_prompt=start", "truncate_prompt"),
        ("data.fallback_prompt={text}", "is never used"),
        ("data.tools=nowhere.json", "cannot be read"),
    ],
)
def test_a_mistake_says_what_is_there(project, override, words):
    project.write_rows(LOGS * 10)
    assert words in project.run("preprocess", override, status=2).stderr


@pytest.mark.parametrize("mapping", ["{0: billing, 1: 'a, b', 2.0: '007'}", "labels.csv", "excel.csv", "labels.json"])
def test_map_gives_what_the_mapped_file_would(project, mapping):
    names = ["billing", "a, b", "007"]
    Path("labels.csv").write_text('\ufeffid,name\r\n0,billing\r\n1,"a, b"\r\n\r\n2,007\r\n')
    Path("excel.csv").write_text("0; billing;\n \n1;a, b;\n2;007;\n")
    Path("labels.json").write_text(json.dumps(names))
    project.write_rows([row | {"category": names[row["category"]]} for row in LOGS])
    expected = texts(project)
    project.write_rows(LOGS)
    assert texts(project, f"data.map.category={mapping}") == expected
    assert "category mapped in 24 rows" in project.run("preprocess", f"data.map.category={mapping}").stdout


def test_the_hold_out_is_drawn_before_long_rows_are_dropped(project):
    project.write_rows([{"text": f"{i} " + "parcel " * 60 * (i % 2), "category": "one"} for i in range(60)])
    whole = lines(prepared(project, "data.eval=20").eval)
    assert lines(prepared(project, "data.eval=20", "data.prompt=So: {text}", "data.system=Hi").eval) == whole
    limit = ["data.eval=20", "preprocessing.global_max_sequence_length=40"]
    assert lines(prepared(project, *limit, "preprocessing.overflow=truncate_prompt").eval) == whole
    assert lines(prepared(project, *limit, "preprocessing.overflow=drop").eval) == [i for i in whole if i % 2 == 0]
    assert len(prepared(project, *limit, "data.eval.draw_from=kept").eval) == 20
    assert (
        "To keep them, set preprocessing.overflow to truncate_prompt, or raise" in project.report(*limit)["warnings"][0]
    )


def test_a_run_of_the_first_release_keeps_its_draw_and_its_default_rate(project):
    project.write_rows([{"text": f"{i} " + "parcel " * 60 * (i % 2), "category": "one"} for i in range(20)])
    recipe = [
        "data.eval=6",
        "preprocessing.global_max_sequence_length=40",
        "optimizer={type: muon, schedule: constant}",
    ]
    project.run("train", *recipe, "trainer.max_steps=1", "data.eval.draw_from=kept", "optimizer.learning_rate=1e-5")
    state = project.state()
    del state["recipe"]["data"]["eval"]["draw_from"], state["default_rate"]
    (project.output / "run.json").write_text(json.dumps(state))
    assert evaluate("run", sampling={"max_new_tokens": 1})["rows"] == 6
    project.run("train", *recipe, "trainer.max_steps=2")
    assert project.state()["tokens"] == state["tokens"] and project.metrics()[1]["learning_rate"] == 1e-5


@pytest.mark.parametrize("seed", range(3))
def test_groups_stay_whole_and_strata_keep_their_shares(project, seed):
    rng = np.random.RandomState(seed)
    kinds = rng.choice(["one", "two", "six"], 200, p=[0.8, 0.15, 0.05])
    rows = [{"text": f"{seed} {i}", "category": kind, "task": rng.randint(40)} for i, kind in enumerate(kinds)]
    project.write_rows(rows)
    grouped = prepared(project, "data.eval={hold_out: 0.2, group_by: task}")
    trained, held = ({rows[i]["task"] for i in lines(split)} for split in grouped.splits)
    assert not trained & held and 35 <= len(grouped.eval) <= 40
    found = Counter(kinds[lines(prepared(project, "data.eval={hold_out: 0.2, stratify_by: category}").eval)])
    assert found.total() == 40 and all(abs(found[kind] - count / 5) < 1 for kind, count in Counter(kinds).items())


def test_duplicates_go_across_sources_and_do_not_move_the_hold_out(project):
    project.write_rows([ROWS[0], ROWS[0] | {"category": "seven"}], "more.jsonl")
    project.write_rows([*ROWS, *ROWS[:3]])
    project.recipe["data"] |= {"train": ["rows.jsonl", "more.jsonl"]}
    assert texts(project, "data.deduplicate=true") == list(dict.fromkeys(texts(project)))
    report = project.report("data.deduplicate=true")["train"]
    assert (report["read"], report["used"], report["dropped"], report["duplicates"]) == (16, 12, {"duplicate": 4}, 0)
    held = [lines(prepared(project, "data.eval=4", f"data.deduplicate={word}").eval) for word in ("true", "false")]
    assert held[0] == held[1]


@pytest.mark.parametrize(("keep", "kept"), [("start", [True, False]), ("end", [False, True]), ("both", [True, True])])
@pytest.mark.slow_after(1)
def test_a_prompt_is_shortened_alike_in_training_generate_and_evaluate(project, keep, kept):
    long = {"text": "billing " + "my parcel " * 90 + "shipping", "category": "one"}
    project.write_rows([long, ROWS[0]])
    project.recipe["preprocessing"] = {
        "global_max_sequence_length": 60,
        "overflow": "truncate_prompt",
        "keep_prompt": keep,
    }
    text = texts(project)[0]
    assert ["billing" in text, "shipping" in text] == kept
    project.run("train", *ON_TRAINING_ROWS)
    row = json.loads(Path(evaluate("run", sampling={"max_new_tokens": 6})["predictions"]).read_text().splitlines()[0])
    assert ["billing" in row["prompt"], "shipping" in row["prompt"]] == kept
    assert generate("run", long["text"], sampling={"max_new_tokens": 6})[0]["generated"] == row["tuned"]


def test_a_fallback_prompt_is_for_rows_whose_optional_column_is_blank(project):
    project.write_rows([ROWS[0] | {"more": "six"}, ROWS[0] | {"more": ""}, ROWS[0]])
    found = texts(project, "data.prompt=A {text}+{more}", "data.fallback_prompt=B {text}")
    assert ["A Question 0: where is +six" in found[0], *("B Question" in text for text in found[1:])] == [True] * 3


def test_a_file_of_tools_under_the_shipped_template_outlives_the_file(project):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": '{"id": 7}'}}]}
    chat = [
        {"role": "user", "content": "Hi"},
        call,
        {"role": "tool", "content": "Oslo"},
        {"role": "assistant", "content": "one"},
    ]
    project.write_rows([{"messages": chat, "tools": TOOLS}])
    project.recipe |= {"data": {"train": "rows.jsonl"}}
    assert "chatml_tools" in project.run("preprocess", status=2).stderr
    project.recipe |= {"preprocessing": {"chat_template": "chatml_tools"}}
    (expected,) = texts(project)
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in expected
    assert expected.endswith(
        'assistant\n<tool_call>\n{"name": "find", "arguments": {"id": 7}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nOslo\n</tool_response><|im_end|>\n<|im_start|>assistant\none<|im_end|>"
    )
    project.write_rows([{"messages": chat}])
    Path("tools.json").write_text(json.dumps(TOOLS))
    assert texts(project, "data.tools=tools.json") == [expected]
    project.run("train", "data.tools=tools.json", *ON_TRAINING_ROWS)
    Path("tools.json").unlink()
    result = evaluate("run", sampling={"max_new_tokens": 5})
    assert (result["generated_rows"], result["tool_call_turns"], result["metrics"]["tool_name"]["tuned"]["value"]) == (
        2,
        1,
        0,
    )
    first = json.loads(Path(result["predictions"]).read_text().splitlines()[0])
    assert expected.startswith(first["prompt"])
    assert generate("run", "Hi", sampling={"max_new_tokens": 5})[0]["generated"] == first["tuned"]


def test_rows_in_memory_give_the_tokens_of_their_file(project):
    rows = [{"text": "NA", "category": "007"}, {"text": "Hi", "category": None}, {"text": "So", "category": "one"}]
    project.write_rows(rows)
    expected = [one["sequences"] for one in project.dump()]
    labelled = datasets.Dataset.from_list(rows).class_encode_column("category")
    for given in (rows, pandas.DataFrame(rows), labelled, {"path": rows, "where": {"text": ["NA", "So"]}}, [rows]):
        preprocess(project.recipe | {"data": project.recipe["data"] | {"train": given}}, dump="memory.jsonl")
        assert [json.loads(line)["sequences"] for line in Path("memory.jsonl").read_text().splitlines()] == expected
    with pytest.raises(InputError, match=r"^recipe: trainer\.epoch: .*\n  Did you mean epochs"):
        validate(project.recipe | {"trainer": {"epoch": 1}})


@pytest.mark.slow
def test_a_run_on_rows_in_memory_resumes_and_keeps_them(project, monkeypatch):
    monkeypatch.setenv("FTCLI_CACHE", str(project.folder / "cache"))
    data = project.recipe["data"] | {"train": pandas.DataFrame(ROWS), "eval": 3}
    recipe = project.recipe | {"data": data, "optimizer": {"schedule": "constant"}}
    train(recipe, {"trainer.max_steps": 1})
    first = project.metrics()
    assert train(recipe, {"trainer.max_steps": 2})["steps"] == 2 and project.metrics()[:1] == first
    shutil.rmtree("cache")
    assert "already finished" in ftcli("train", "run/recipe.yaml").stdout
    assert evaluate("run", data=ROWS[:2], sampling={"max_new_tokens": 2})["rows"] == 2
    by_rows = generate("run", data=pandas.DataFrame(ROWS[:2]), sampling={"max_new_tokens": 3})
    by_prompts = generate("run", [row["text"] for row in ROWS[:2]], sampling={"max_new_tokens": 3})
    assert [one["generated"] for one in by_rows] == [one["generated"] for one in by_prompts]
