"""What a finished run says of itself: overfitting, a loss that still falls, and rows that may be mislabelled."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
from conftest import ftcli
from transformers import AutoModelForCausalLM

from ftcli.recipe.schema import Recipe
from ftcli.runs.advice import advice_on
from ftcli.runs.history import History
from ftcli.training.suspect_rows import SuspectRows
from ftcli.training.terms import SequenceLoss

FALLING = [2 - step / 40 + step % 2 / 20 for step in range(40)]
NOISY = [1 - step / 400 + step % 2 for step in range(40)]


def advice(evaluations, losses=(1,), rows=1000, model_step=None, drift=None, **trainer):
    recipe = Recipe.model_validate({"base_model": "a/b", "data": {"train": "a/b"}, "trainer": trainer})
    lines = [{"split": "train", "step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    for number, values in enumerate(evaluations):
        metrics = values if isinstance(values, dict) else {"loss": values}
        lines.append({"split": "eval", "step": 10 * number} | metrics)
    facts = {"identity": SimpleNamespace(recipe=recipe), "train_facts": {"used": rows}, "model_step": model_step}
    state = SimpleNamespace(status="finished", drift=drift, suspect_rows=[], rate_race=None, **facts)
    return " ".join(advice_on(state, History(recipe.trainer, lines)))


def test_each_finding_follows_from_the_curves():
    assert "overfitted from step 20: after that, evaluation loss went from 1 to 1.5. Train" in advice([3, 2, 1, 1.5])
    assert advice([3, 2, 1, 1.5], model_step=20, keep_best="loss").endswith("went from 1 to 1.5.")
    assert "still improving: after step 10, evaluation loss went from 2 to 1." in advice([3, 2, 1])
    assert "made the model worse" in advice([3, 4])
    assert "still improving: its loss on new rows fell from 1.41 to 1.16" in advice([3, 1], FALLING)
    assert "overfitted from step 10" in advice([{"macro_f1": x} for x in (0.1, 0.9, 0.7)], keep_best="macro_f1")
    assert "0.300 nats a token. That is over trainer.max_drift" in advice([], drift=0.3, max_drift=0.2)
    assert "set trainer.max_drift" in advice([], drift=0.3) and advice([], drift=0.3, max_drift=1).endswith("token.")


def test_nothing_is_said_without_evidence():
    assert not advice([3, 1])
    assert not advice([3, 1, 1.01]) and not advice([3, 1, 0.99])
    assert not advice([{"loss": loss, "accuracy": right} for loss, right in ((3, 0.1), (1, 0.7), (1.5, 0.8))])
    assert not advice([], NOISY)
    assert not advice([], FALLING, rows=300)  # a loss on rows that were seen before falls anyway


def test_the_listed_rows_are_the_highest_of_the_later_steps_whenever_the_run_is_resumed():
    draw = random.Random(0)
    steps = [[SequenceLoss(f"a:{draw.randrange(900)}", draw.random() ** 9, 2) for _ in range(50)] for _ in range(60)]
    suspects = SuspectRows(31, counts_whole_answers=True)
    for step, losses in enumerate(steps, 1):
        state = json.loads(json.dumps(suspects.state_dict()))
        suspects = SuspectRows(31, counts_whole_answers=True)
        suspects.load_state_dict(state)
        suspects.add(step, losses)
    later = sorted((2 * loss, source) for losses in steps[30:] for source, loss, _ in losses)
    highest = sorted({source: loss for loss, source in later}.items(), key=lambda row: -row[1])[:100]
    assert [(row["source"], row["loss"]) for row in suspects.listed()] == highest


def test_a_rows_loss_is_stock_transformers_mean_over_its_answer(project, llama_folder, monkeypatch):
    found = []
    monkeypatch.setattr(SuspectRows, "add", lambda _, __, losses: found.extend(losses))
    rows = project.dump()
    project.run("train", "trainer.batch_size=11", "trainer.micro_batch_tokens=90")
    model = AutoModelForCausalLM.from_pretrained(llama_folder)
    expected = {}
    for row in rows:
        ids, weights = (torch.tensor([row["sequences"][0][name]]) for name in ("input_ids", "weights"))
        expected[row["source"]] = model(ids, labels=ids.masked_fill(weights == 0, -100)).loss.item()
    assert {row.source: row.loss for row in found} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"completion": "{right}"},
        {"label": "right", "type": "classify"},
        {"chosen": "{right}", "rejected": "{wrong}", "type": "dpo"},
        {"chosen": "{right}", "rejected": "{wrong}", "type": "reward"},
    ],
    ids=lambda keys: keys.get("type", "sft"),
)
@pytest.mark.slow_after(1)
def test_flipped_rows_are_listed_first_by_file_and_line(project, keys):
    flipped = {250, 300, 333}
    rows = []
    for line in range(1, 401):
        answers = ["billing", "shipping"][:: 1 if line % 2 != (line in flipped) else -1]
        rows.append({"text": ["one", "two"][line % 2], "right": answers[0], "wrong": answers[1]})
    project.write_rows(rows)
    keys = dict(keys)
    project.recipe["trainer"] |= {"type": keys.pop("type", "sft"), "batch_size": 10}
    project.recipe["data"] = {"train": "rows.jsonl", "prompt": "{text}", "shuffle": False} | keys
    summary = json.loads(project.run("train", "optimizer.learning_rate=0.01", "--json").stdout)
    assert {row["source"] for row in summary["suspect_rows"][:3]} == {f"rows.jsonl:{line}" for line in flipped}
    assert "may be mislabelled: rows.jsonl:" in summary["advice"][-1]
    ftcli("report", "run")
    assert "<td>rows.jsonl:333<td>" in (project.output / "report.html").read_text()
