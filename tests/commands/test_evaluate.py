"""`evaluate`: the run's own figures again, the text metrics, and the intervals."""

import json

import pytest
from conftest import JUDGED, REWARDS, ROWS, ftcli
from toys import save_model, tiny_model

from ftcli import evaluate, generate

SAMPLED = "trainer.sampling.max_new_tokens=4"
TRAINERS = {
    "sft": ["data.completion={chosen}"],
    "sft on everything": ["data.completion={chosen}", "preprocessing.train_on=everything"],
    "dpo": ["trainer.type=dpo", "trainer.sft_weight=0.1", "adapter.r=4"],
    "dpo with a reference": ["trainer.type=dpo", "trainer.reference=other"],
    "kto": ["trainer.type=kto", "data.completion={chosen}"],
    "reward": ["trainer.type=reward", "adapter.r=4"],
    "gkd": ["trainer.type=gkd", "trainer.teacher=other", "data.completion={chosen}", SAMPLED],
    "gkd on prompts": ["trainer.type=gkd", "trainer.teacher=other", "trainer.on_policy=1", SAMPLED],
    "grpo": ["trainer.type=grpo", "trainer.rewards=[rewards.py:even, {type: length, weight: 2}]", SAMPLED],
}


def predictions(result):
    with open(result["predictions"]) as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.slow_after(2)
def test_the_trainers_metrics_are_those_of_the_runs_first_and_last_evaluation(project, name):
    save_model(tiny_model(initializer_range=0.1), project.folder / "other")
    (project.folder / "rewards.py").write_text(REWARDS)
    project.write_rows(JUDGED)
    project.recipe["data"] = {"train": "rows.jsonl", "eval": 6, "prompt": "{prompt}"}
    project.run("train", "optimizer.learning_rate=1e-2", *TRAINERS[name])
    result = evaluate("run")
    shared = result["metrics"].keys() & project.metrics("eval")[0].keys()
    assert ("reward" if name == "grpo" else "loss") in shared and result["rows"] == 6
    for side, logged in zip(("base", "tuned"), project.metrics("eval"), strict=True):
        for metric in shared:
            found = result["metrics"][metric][side]
            assert found["low"] <= found["value"] <= found["high"]
            assert found["value"] == pytest.approx(logged[metric], rel=1e-4, abs=1e-5), (side, metric)
    for row in predictions(result):
        given = JUDGED[int(row["source"].split(":")[1]) - 1]
        if name == "reward":
            (scored,) = generate("run", given["prompt"], answer=given["chosen"])
            assert row["tuned_chosen_score"] == pytest.approx(scored["score"], abs=1e-5)
        else:
            assert row["prompt"] == f"<s><|im_start|>user\n{given['prompt']}<|im_end|>\n<|im_start|>assistant\n"
            assert row["reference"] == (None if name in ("grpo", "gkd on prompts") else given["chosen"])
            assert given["label"] or name != "kto"


@pytest.mark.slow
def test_a_model_that_has_learnt_its_rows_matches_them_and_the_overlap_is_said(project):
    project.write_rows(ROWS[:3])
    project.run("train", "trainer.max_steps=50", "optimizer.learning_rate=1e-2")
    assert "no data.eval" in ftcli("evaluate", "run", status=2).stderr
    project.write_rows([*ROWS[:2], ROWS[2] | {"category": "one two"}], "new.jsonl")
    result = ftcli("evaluate", "run", "--data", "new.jsonl")
    assert "3 of 3 rows were trained on" in result.stderr and max(map(len, result.stdout.splitlines())) <= 80
    summary = json.loads((project.output / "evaluations/1/summary.json").read_text())
    found = {name: [one["value"] for one in sides.values()] for name, sides in summary["metrics"].items()}
    assert found["exact_match"] == pytest.approx([0, 2 / 3, 2 / 3]) and found["stopped"][1] == 1
    assert found["rouge_l"][1] == pytest.approx((1 + 1 + 0.8) / 3)
    assert [row["tuned"] for row in predictions(summary)] == [row["category"] for row in ROWS[:3]]

    (project.folder / "rows.jsonl").unlink()
    result = ftcli("evaluate", "run", "--data", "new.jsonl", "--limit", 2, "--json")
    assert "ftcli cannot check whether" in result.stderr and json.loads(result.stdout)["rows"] == 2
    assert sorted(path.name for path in (project.output / "evaluations").iterdir()) == ["1", "2"]


def test_scores_are_of_the_unit_that_they_name_on_rows_that_were_not_trained_on(project):
    labels = ["one", "two", "six", "billing"]
    footer = " my parcel" * 30

    def tickets(first, count):
        return [{"text": f"{i}{footer}", "category": labels[i % 4]} for i in range(first, first + count)]

    project.write_rows(tickets(100, 16))
    project.recipe["preprocessing"] = {"global_max_sequence_length": 30, "overflow": "truncate_prompt"}
    project.run("train", "trainer.max_steps=1")
    # The prompts are cut to the same tokens, so every row gets the same answer. The last two were trained on.
    result = evaluate("run", data=tickets(0, 8) + tickets(100, 2), choices="auto")
    assert (result["rows"], result["generated_rows"], result["trained_rows"]) == (8, 8, 0)
    assert result["metrics"]["exact_match"]["tuned"]["value"] == 0.25
    same = [row | {"text": "Hi"} for row in tickets(0, 4)]
    assert evaluate("run", data=same, choices="auto")["metrics"]["exact_match"]["tuned"]["value"] == 0.25

    # Free text: one prompt has most of the rows, and a sample of 10 must still have 10 prompts.
    texts = [{"text": f"{min(i, 30)}{footer}", "category": f"parcel {i}"} for i in range(130)]
    result = evaluate("run", data=texts, limit=10, sampling={"max_new_tokens": 1})
    assert result["generated_rows"] == 10 and result["references"] == result["rows"] in (10, 109)
    project.write_rows(texts, "new.jsonl")
    said = ftcli("evaluate", "run", "--data", "new.jsonl", "--max-new-tokens", 1).stdout
    assert "31 prompts were answered" in said and "their 130 answers are references" in said


def test_changed_data_cannot_be_held_out_again(project):
    project.run("train", "data.eval=3")
    project.write_rows(ROWS[1:])
    assert "other rows would now be held out" in ftcli("evaluate", "run", status=2).stderr
    assert evaluate("run", data=ROWS[:1], sampling={"max_new_tokens": 1})["trained_rows"] is None
    assert evaluate("run", data="rows.jsonl", limit=2, sampling={"max_new_tokens": 1})["trained_rows"] == 2


@pytest.mark.slow
def test_raw_text_and_cut_answers_are_scored_and_not_generated_for(project):
    project.write_rows([*ROWS[:2], {"text": "Hi", "category": "one " * 99}], "new.jsonl")
    project.write_rows(ROWS[2:])
    project.run("train", "data.eval=new.jsonl", "preprocessing.global_max_sequence_length=60")
    result = ftcli("evaluate", "run", "--json")
    assert "1 rows get no generated answer" in result.stderr and json.loads(result.stdout)["generated_rows"] == 2
    project.run("train", "data={train: rows.jsonl, eval: 3, text: '{text}'}", "--overwrite")
    assert not (project.output / "evaluations").exists()
    assert list(evaluate("run")["metrics"]) == ["loss", "perplexity", "token_accuracy"]
    for flags in (["--temperature", 1], ["-o", "out.csv"]):
        assert "othing is generated" in ftcli("evaluate", "run", *flags, status=2).stderr


@pytest.mark.slow
def test_other_rows_get_the_templates_that_they_do_not_name(project):
    project.write_rows([{"text": "A story."}], "story.jsonl")
    project.write_rows([{"text": "Hi", "question": "Why?", "gold": "six"}], "gold.jsonl")
    tickets = {"path": "rows.jsonl", "system": "Sort it.", "prompt": "Ticket: {text}", "completion": "{category}"}
    project.recipe["data"] = {"train": ["story.jsonl", tickets]}
    project.run("train", "trainer.max_steps=1")
    (row,) = predictions(evaluate("run", data="{path: gold.jsonl, completion: '{gold}'}"))
    assert "Sort it.<|im_end|>\n<|im_start|>user\nTicket: Hi<" in row["prompt"] and row["reference"] == "six"


@pytest.mark.slow
def test_the_recipes_own_rows_are_found_in_a_folder_and_their_overlap_is_said(project):
    (project.folder / "splits").mkdir()
    for name, rows in (("validation", ROWS[:2]), ("test", ROWS[:3])):
        project.write_rows(rows, f"splits/{name}.jsonl")
    project.run("train", "data.eval=splits", "data.on_overlap=keep", "trainer.max_steps=1")
    assert "2 of 2 rows were trained on" in ftcli("evaluate", "run").stderr


def test_a_teacher_that_has_changed_is_refused(project):
    save_model(tiny_model(initializer_range=0.1), project.folder / "other")
    project.run("train", "data.eval=2", "trainer={type: gkd, teacher: other, on_policy: 0, max_steps: 1}")
    save_model(tiny_model(initializer_range=0.2), project.folder / "other")
    assert "is not the trainer.teacher that" in ftcli("evaluate", "run", status=2).stderr
