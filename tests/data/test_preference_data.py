"""Pairs and labelled rows: their shapes, their tokens, and what the dry run says of them."""

import json

import pytest
from conftest import JUDGED
from hypothesis import given
from hypothesis import strategies as st
from reading import BYTES, interpret, merge, texts
from toys import CHATML

from ftcli.data.records import DataError
from ftcli.recipe.data import Task
from tests.commands.test_dry_run import PUBLISHED, published  # noqa: F401


def said(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


HISTORY = said("Hi", "Hello", "Where?")
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("one", "two six"))
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Where?\n\nAssistant:"
SHARED = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in HISTORY]
FORMS = {
    "lists": {"prompt": HISTORY, "chosen": GOOD, "rejected": BAD},
    "the end of the prompt in each side": {
        "prompt": HISTORY,
        "chosen": HISTORY[2:] + GOOD,
        "rejected": HISTORY[2:] + BAD,
    },
    "messages that end in the chosen": {"messages": HISTORY + GOOD, "chosen": "one", "rejected": "two six"},
    "cells": {
        "input": json.dumps({"messages": HISTORY}),
        "chosen": str(GOOD[0]),
        "rejected": json.dumps(BAD[0] | {"id": 1}),
    },
    "texts": {"prompt": HISTORY, "chosen": "one", "rejected": "two six"},
    "whole": {"chosen": HISTORY + GOOD, "rejected": HISTORY + BAD},
    "whole, with more": {
        "prompt": "Hi",
        "messages": HISTORY + GOOD,
        "chosen": HISTORY + GOOD,
        "rejected": HISTORY + BAD,
    },
    "transcripts": {"chosen": TRANSCRIPT + " one", "rejected": TRANSCRIPT + " two six"},
    "a transcript as the prompt": {"prompt": TRANSCRIPT, "chosen": " one", "rejected": " two six"},
    "ShareGPT": {
        "conversations": SHARED,
        "chosen": {"from": "gpt", "value": "one"},
        "rejected": {"from": "gpt", "value": "two six"},
    },
    "OpenAI": {"input": {"messages": HISTORY}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "Alpaca": {
        "history": [["Hi", "Hello"]],
        "instruction": "Where?",
        "input": "",
        "chosen": "one",
        "rejected": "two six",
    },
}
PROMPT = BYTES.apply_chat_template(HISTORY, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_pair_gives_the_same_tokens(form):
    expected = [(PROMPT + answer, answer) for answer in ("one<|im_end|>", "two six<|im_end|>")]
    assert texts(merge(FORMS[form], task=Task.PAIRS)) == expected
    scored = merge(FORMS[form], task=Task.SCORED_PAIRS).examples[0].sequences
    assert [s.ids.tolist() for s in scored] == [
        BYTES.apply_chat_template(HISTORY + a)["input_ids"] for a in (GOOD, BAD)
    ]
    assert [s.weights.nonzero()[0].tolist() for s in scored] == [[len(s) - 1] for s in scored]


def test_templates_and_a_system_message():
    keys = {"system": "Be {tone}", "prompt": "{q}?", "chosen": "{a.0}", "rejected": "{a.1}"}
    good, bad = texts(merge({"tone": "brief", "q": "Hi", "a": ["one", "two"]}, task=Task.PAIRS, data=keys))
    assert "Be brief" in good[0] and "Hi?" in bad[0] and (good[1], bad[1]) == ("one<|im_end|>", "two<|im_end|>")


def test_conversations_that_part_early_are_scored_from_there():
    row = {"chosen": said("Hi", "one", "More", "two"), "rejected": said("Hi", "six")}
    assert [trained for _, trained in texts(merge(row, task=Task.PAIRS))] == [
        "one<|im_end|>two<|im_end|>",
        "six<|im_end|>",
    ]
    rewriting = CHATML.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '' }}")
    with pytest.raises(DataError, match="several turns"):
        merge(row, BYTES, rewriting, task=Task.PAIRS)


@pytest.mark.parametrize("task", [Task.PAIRS, Task.SCORED_PAIRS])
@pytest.mark.parametrize(
    ("chosen", "rejected", "reason"),
    [
        (said("Hi", "one"), said("Hi", "one"), "identical pair"),
        (said("Hi", "one"), said("Hello", "two"), "the two sides have different prompts"),
        (said("Hi", "one"), said("Hi", " "), "no answer"),
    ],
)
def test_a_pair_with_nothing_to_compare_is_dropped_by_name(task, chosen, rejected, reason):
    assert merge({"chosen": chosen, "rejected": rejected}, task=task).dropped == reason


LONG = {
    "prompt": said("billing", "two", "one two three four five"),
    "chosen": "six one",
    "rejected": "six two two two two",
}


@pytest.mark.parametrize("task", [Task.PAIRS, Task.SCORED_PAIRS])
@given(cap=st.integers(2, 50), overflow=st.sampled_from(["truncate", "truncate_prompt"]))
@pytest.mark.slow_after(1)
def test_both_sides_keep_the_same_prompt_within_the_limit(task, cap, overflow):
    merged, whole = merge(LONG, cap=cap, overflow=overflow, task=task), merge(LONG, task=task).examples[0].sequences
    if merged.dropped:
        assert cap < len(whole[0])
        return
    (good, _), (bad, _) = texts(merged)
    assert good != bad and good.rpartition("six")[0] == bad.rpartition("six")[0]
    assert all(len(sequence) <= cap and sequence.targets for sequence in merged.examples[0].sequences)
    assert merged.truncated == (cap < len(whole[1]))
    assert bad.rstrip().endswith("two<|im_end|>") or (overflow == "truncate" and merged.truncated)


def test_a_pair_that_the_limit_leaves_identical_is_dropped():
    (sequence, _) = merge(LONG, task=Task.PAIRS).examples[0].sequences
    cap = int(sequence.weights.argmax()) + len(BYTES.encode("six", add_special_tokens=False))
    assert merge(LONG, cap=cap, task=Task.PAIRS).dropped == "identical within the length limit"


@pytest.mark.parametrize(("label", "rating"), [(True, 1), (0, 0), ("FALSE", 0), ("good", 1), (" 1 ", 1)])
def test_a_label_judges_the_last_answer(label, rating):
    row = {"messages": HISTORY + GOOD, "label": label}
    assert interpret(row, Task.LABELLED).rating == rating
    assert texts(merge(row, task=Task.LABELLED)) == [(PROMPT + "one<|im_end|>", "one<|im_end|>")]


@pytest.mark.parametrize(
    ("task", "row", "words"),
    [
        (Task.LABELLED, {"prompt": "q", "completion": "a", "label": 3}, "label is 3"),
        (Task.LABELLED, {"prompt": "q", "completion": "a", "label": None}, "label is blank"),
        (Task.LABELLED, {"prompt": "q", "completion": "a"}, r"(?s)no label.*data\.label"),
        (Task.SCORED_PAIRS, FORMS["lists"] | {"margin": "big"}, "margin is big"),
        (Task.PAIRS, {"chosen": "one", "rejected": "two"}, "has no prompt"),
        (Task.PAIRS, FORMS["lists"] | {"chosen": [GOOD[0] | {"weight": 2}]}, "has a weight"),
        (Task.PAIRS, FORMS["texts"] | {"chosen": ["Hi", "one"]}, "list of texts"),
        (Task.PAIRS, FORMS["texts"] | {"prompt": said("Hi", "Hello")}, "ends with an answer"),
        (Task.ANSWERS, FORMS["lists"], "set trainer.type to dpo"),
    ],
)
def test_a_row_that_the_trainer_cannot_use(task, row, words):
    with pytest.raises(DataError, match=words):
        interpret(row, task)


@pytest.mark.parametrize("trainer", ["dpo", "reward"])
@pytest.mark.parametrize("command", ["validate", "preprocess", "train"])
def test_data_without_pairs_is_an_error_before_any_weights_load(project, monkeypatch, trainer, command):
    monkeypatch.setattr("ftcli.build.placing.load_model", None)
    project.write_rows([{"prompt": "q", "completion": "a", "worse": "b"}])
    project.recipe["data"] = {"train": "rows.jsonl"}
    message = project.run(command, f"trainer.type={trainer}", status=2).stderr
    assert all(words in message for words in ("prompt, completion, worse", "data.chosen", "data.rejected"))


def test_the_dry_run_shows_pairs_and_what_is_wrong_with_them(project):
    longer = [{"prompt": str(i), "chosen": "one two", "rejected": "six"} for i in range(27)]
    same, turned = (
        {"prompt": "q", "chosen": "a", "rejected": "a"},
        {"prompt": "0", "chosen": "six", "rejected": "one two"},
    )
    project.write_rows([*longer, same, turned, longer[1] | {"rejected": "one two two"}, longer[2]])
    project.recipe |= {"data": {"train": "rows.jsonl"}, "trainer": {"type": "dpo"}}
    train, result = project.report()["train"], project.run("preprocess")
    assert (train["dropped"], train["duplicates"], train["conflicting"]) == ({"identical pair": 1}, 1, 1)
    assert train["chosen_longer"] == pytest.approx(28 / 30) and "longer in 93% of the pairs, so" in result.stderr
    assert "chosen:\n" in result.stdout and "⟦six<|im_end|>⟧" in result.stdout.partition("rejected:\n")[2]
    good, bad = project.dump()[0]["sequences"]
    assert sum(good["weights"]) > sum(bad["weights"])


def test_the_dry_run_counts_labels(project):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": i > 1} for i, row in enumerate(JUDGED)]
    project.write_rows([*rows, rows[0] | {"label": True}])
    project.recipe |= {"data": {"train": "rows.jsonl"}, "trainer": {"type": "kto"}}
    report = project.report()
    assert [report["train"][key] for key in ("good", "bad", "duplicates", "conflicting")] == [10, 2, 0, 1]
    assert "trainer.bad_weight 5 " in report["warnings"][-1]
    assert [row["label"] for row in project.dump()][:3] == [False, False, True]


@pytest.mark.parametrize(
    ("path", "trainer", "shape", "used"),
    [
        ("polite_dpo", "dpo", "Alpaca pairs", 1094),
        ("orca_dpo", "reward", "OpenAI pairs", 284),
        ("lf_kto", "kto", "messages", 300),
    ],
)
@pytest.mark.slow
def test_public_preference_data_preprocesses_as_published(published, path, trainer, shape, used):  # noqa: F811
    published.recipe |= {"data": {"train": str(PUBLISHED / path)}, "trainer": {"type": trainer}}
    train = published.report()["train"]
    assert (train["used"], list(train["sources"][0]["shapes"])) == (used, [shape])


def test_a_prompt_is_never_set_aside_in_silence():
    with pytest.raises(DataError, match="the prompt that the recipe names"):
        interpret(FORMS["whole, with more"], Task.PAIRS, prompt="Be brief: {prompt}")
    row = {"prompt": "Write a dialogue", "chosen": "Human: a\n\nAssistant: b", "rejected": "Human: a\n\nAssistant: c"}
    assert [m.content for m in interpret(row, Task.PAIRS).sides[0].messages] == [row["prompt"], row["chosen"]]
    assert merge(FORMS["lists"] | {"rejected": []}, task=Task.PAIRS).dropped == "no answer"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TRANSCRIPT, "completion": " one"},
        {"prompt": "Where?", "completion": HISTORY + GOOD},
        {"messages": HISTORY, "completion": "one"},
    ],
)
def test_labelled_rows_take_the_prompts_that_pairs_do(row):
    assert texts(merge(row | {"label": -1.0}, task=Task.LABELLED)) == [(PROMPT + "one<|im_end|>", "one<|im_end|>")]
