"""Evaluation rows are kept out of training, however their copies are written."""

import random
from collections import Counter
from pathlib import Path

import pytest
from conftest import ROWS

from ftcli.data.cache.overlap import Quotations, runs_in, without_common, words_of
from tests.data.test_shaping import lines, prepared


def chat(*texts):
    return {"messages": [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]}


@pytest.mark.parametrize(
    ("text", "is_copy"),
    [
        ("Where is my café? ", True),
        ("where  is my\nCAFÉ", True),
        ("Where is my cafe\u0301\u200b?", True),
        ("Where is my cafe?", False),
        ("Where is my café? Now", False),
    ],
)
def test_a_near_copy_of_an_evaluation_row_is_dropped_under_any_template_and_answer(project, text, is_copy):
    project.write_rows([*ROWS[:3], {"text": text, "category": "one"}])
    project.write_rows([{"asked": "Where is my café?", "category": "two"}], "test.jsonl")
    data = prepared(project, "data.eval={path: test.jsonl, prompt: 'Ticket: {asked}', system: Sort.}")
    assert lines(data.train) == [0, 1, 2, 3][: 4 - is_copy] and len(data.eval) == 1


def test_a_prompt_is_the_same_by_its_whole_text_too_and_its_columns_stay_apart(project):
    project.write_rows([{"a": a, "b": b, "sum": a + b} for a, b in ((1, 11), (2, 3), (4, 5))])
    project.write_rows([{"a": 11, "b": 1, "sum": 12}], "test.jsonl")
    project.write_rows([chat("What is 2 + 3?", "5")], "chats.jsonl")
    sums = {"prompt": "What is {a} + {b}?", "completion": "{sum}"}
    project.recipe["data"] = {"train": {"path": "rows.jsonl"} | sums, "eval": [{"path": "test.jsonl"} | sums]}
    project.recipe["data"]["eval"].append("chats.jsonl")
    assert lines(prepared(project).train) == [0, 2]


@pytest.mark.parametrize("trainer", ["{type: sft}", "{type: grpo, rewards: [exact_match]}"])
def test_rows_that_all_have_one_prompt_are_told_apart_by_the_rest(project, trainer):
    rows = [{"text": "Guess my number", "category": f"{i}"} for i in range(12)]
    project.write_rows(rows[:10])
    project.write_rows(rows[9:], "test.jsonl")
    assert lines(prepared(project, "data.eval=test.jsonl", f"trainer={trainer}").train) == list(range(9))


def test_a_limit_on_evaluation_rows_draws_prompts_evenly_and_keeps_their_references(project):
    sizes = [1, 9] * 100
    rows = [{"text": f"Case {i}", "category": f"Way {k}"} for i, size in enumerate(sizes) for k in range(size)]
    project.write_rows(rows, "test.jsonl")
    data = prepared(project, "data.eval={path: test.jsonl, limit: 300}")
    drawn = Counter(int(rows[line]["text"].split()[1]) for line in lines(data.eval))
    assert drawn.total() == 300 and sum(drawn[i] < sizes[i] for i in drawn) <= 1
    assert 0.35 < sum(sizes[i] == 9 for i in drawn) / len(drawn) < 0.65  # by rows, about 0.77


def test_a_hold_out_leaves_no_twin_in_training(project):
    project.write_rows([{"text": f"Case {i // 2}" + " " * (i % 2), "category": "one"} for i in range(40)])
    data = prepared(project, "data.eval=8")
    held = {line // 2 for line in lines(data.eval)}
    assert lines(data.train) == [line for line in range(40) if line // 2 not in held]
    assert lines(prepared(project, "data.eval=8", "data.on_overlap=keep").eval) == lines(data.eval)


@pytest.mark.parametrize("seed", range(3))
def test_a_chat_is_dropped_if_it_or_an_evaluated_chat_ends_on_a_prompt_of_the_other(project, seed):
    rng = random.Random(seed)
    chats = [rng.choices("abcd", k=rng.choice([4, 4, 6, 8])) for _ in range(70)]
    project.write_rows([chat(*texts) for texts in chats[:30]], "a.jsonl")
    project.write_rows([chat(*texts) for texts in chats[30:60]], "b.jsonl")
    project.write_rows([chat(*texts) for texts in chats[60:]], "test.jsonl")
    project.recipe["data"] = {"train": ["a.jsonl", "b.jsonl"], "eval": "test.jsonl"}

    def begins(one, other):
        return one[:-1] == other[: len(one) - 1]

    kept = [i for i in range(60) if not any(begins(chats[i], one) or begins(one, chats[i]) for one in chats[60:])]
    assert lines(prepared(project).train) == [i % 30 for i in kept] and len(kept) < 60


@pytest.mark.parametrize("train", ["rows", "rows/*.jsonl"])
def test_an_evaluation_file_among_the_training_files_is_not_read(project, train):
    Path("rows").mkdir()
    project.write_rows(ROWS[:3], "rows/a.jsonl")
    project.write_rows(ROWS[3:], "rows/held_back.jsonl")
    report = project.report(f"data.train={train}", "data.eval={path: rows/held_back.jsonl, limit: 2}")
    warning = "held_back.jsonl is in data.eval, so it is not trained on"
    assert (report["train"]["read"], report["eval"]["used"], report["warnings"]) == (3, 2, [warning])
    part = "data.eval={path: rows/held_back.jsonl, where: {category: one}}"
    assert project.report(f"data.train={train}", part)["train"]["used"] == 8


def test_evaluating_on_the_training_rows_takes_a_key(project):
    assert "set data.on_overlap to keep" in project.run("preprocess", "data.eval=rows.jsonl", status=2).stderr
    assert "has no effect" in project.run("validate", "data.on_overlap=keep", status=2).stderr
    project.run("train", "data.eval=rows.jsonl", "data.on_overlap=keep", "trainer.max_steps=1")
    assert "## Evaluation" not in Path("run/model/README.md").read_text()


def test_an_item_is_found_in_any_template_by_most_of_its_words():
    long = [f"w{i}" for i in range(2000)]
    items = [
        "Tom has 3 red apples and gives one to Ann. How many are left?",
        "北京是哪个国家的首都",
        "Why?",
        " ".join(long),
    ]
    quotations = Quotations([runs_in(words_of(item)) for item in items])
    assert quotations.within("### Task\nTOM has 3 red apples, and gives one to Ann.\nHow many remain? Why?") == [0]
    assert quotations.within("Sue has 5 red apples and gives one to Bob. How many are left?") == []
    assert quotations.within("问题:北京是哪个国家的首都?答") == [1]
    assert quotations.within(" ".join(long[500:800])) == [3]  # one window of a document
    assert quotations.within(" ".join(long[500:520])) == []

    templated = [runs_in(words_of(f"Answer this question as well as you can: a{i} b{i}")) for i in range(8)]
    assert Quotations(templated).within("Answer this question as well as you can: no") != []
    quotations = Quotations(without_common(templated))
    assert quotations.within("Answer this question as well as you can: no") == []
    assert quotations.within("Answer this question as well as you can: a3 b3") == [3]
