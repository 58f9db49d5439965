"""The default learning rate, and `auto`: its rules, and that its winner is the plain run at that rate."""

import json
import math
import shutil
from pathlib import Path

import pytest
import vision
from conftest import ftcli
from hypothesis import given
from hypothesis import strategies as st
from toys import save_for_head

from ftcli.errors import NotFiniteError
from ftcli.optim import rate_race
from ftcli.optim.default_rate import default_rate
from ftcli.optim.rate_race import Contender, RateRace, rounds_of
from ftcli.recipe.load import load_recipe
from ftcli.training import step
from tests.runs.test_resume import result, saved_steps, stop, unbroken  # noqa: F401

RATE = "optimizer.learning_rate"
WORDS = ["one", "two", "six"]
ROWS = [
    {"prompt": f"Parcel {i} {WORDS[i % 3]}", "chosen": WORDS[i % 3], "rejected": "billing", "label": i % 4 > 0}
    for i in range(27)
]


@pytest.fixture
def project(project, monkeypatch):
    """Twelve steps, with rounds that end at steps 3 and 6."""
    monkeypatch.setattr(rate_race, "_ROUNDS", (0.25, 0.5))
    monkeypatch.setattr(rate_race, "_SHORTEST_ROUND", 3)
    project.write_rows(ROWS[:24])
    project.write_rows(ROWS[24:], "eval.jsonl")
    project.recipe["data"] = {
        "train": "rows.jsonl",
        "eval": "eval.jsonl",
        "prompt": "{prompt}",
        "completion": "{chosen}",
    }
    project.recipe["trainer"] |= {"batch_size": 2, "max_steps": 12, "eval_every": 4}
    project.recipe |= {"adapter": {"r": 4}, "optimizer": {"learning_rate": "auto"}}
    return project


def raced(loss_at, default=1e-3, rounds=(70, 220)):
    """Runs the rules on made-up losses. `loss_at(rate, step)` is None once a contender has failed."""
    race = RateRace(default_rate=default, rounds=list(rounds))
    while heat := race.next_heat():
        losses = [loss_at(heat.rate, step) for step in range(1, heat.last_step + 1)]
        sound = [loss for loss in losses if loss is not None]
        race = race.having(Contender(rate=heat.rate, losses=sound, has_failed=sound != losses))
    return race.model_copy(update={"winner": race.best_rate()})


@pytest.mark.parametrize("best", [1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2])
def test_the_race_finds_the_bottom_of_a_bowl_within_ten_times_the_default(best):
    assert raced(lambda rate, step: 1 + math.log(rate / best) ** 2).winner == best


def test_a_rate_that_leads_early_and_breaks_down_loses_to_the_rate_below_it():
    def loss_at(rate, step):
        return None if rate >= 5e-3 and step > (100 if rate == 5e-3 else 10) else 1 / rate

    race = raced(loss_at)
    assert (race.winner, [contender.rate for contender in race.contenders]) == (2e-3, [1e-3, 2e-3, 5e-3, 1e-2])


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(1e-7, 0.1), st.randoms(use_true_random=True))
def test_any_race_ends_within_new_rows_and_adds_at_most_45_percent(steps, new_steps, default, rng):
    rounds = rounds_of(steps, new_steps, math.ceil(0.05 * steps))
    assert rounds or steps < 170 or new_steps < max(38, 0.1 * steps + 2)
    levels = {}
    race = raced(lambda rate, step: levels.setdefault(rate, rng.choice([None, 1.0, rng.random()])), default, rounds)
    assert max(rounds, default=0) <= new_steps and race.extra_steps <= 0.45 * steps


def test_the_default_rate_follows_its_formula_within_the_evidence():
    def rate(*overrides, width=2048, steps=800):
        recipe = load_recipe(Path("r.yaml"), overrides, text="{base_model: a/b, data: {train: a/b}}")
        return default_rate(recipe, width, steps)

    lora = "adapter.r=16"
    assert (rate(lora), rate(), rate(lora, "optimizer.type=muon")) == (4e-4, 4e-5, 1.2e-3)
    assert [rate(lora, width=width) for width in (32, 512, 8192, 16384)] == [8e-4, 8e-4, 2e-4, 2e-4]
    assert [rate(lora, steps=steps) for steps in (5, 100, 10**6)] == [6.1e-4, 6.1e-4, 4e-4]
    assert rate("adapter.r=64") == 5.3e-4
    assert rate(lora, "adapter.alpha=128") == rate(lora, "adapter.rslora=true") == rate("adapter.lora_plus=4") == 2e-4
    assert rate(lora, "trainer.type=dpo", width=512) == 1e-5


PAIRS = ["data.completion=null", "data.chosen={chosen}"]
HEAD = ["base_model=./encoder", "trainer.type=classify", "data.completion=null", "data.label=chosen"]
PASSAGES = "data={train: rows.jsonl, eval: eval.jsonl, query: '{prompt}', positive: '{chosen}'}"
KINDS = {
    "lora": ["adapter.dropout=0.2", "trainer.keep_best=loss", "trainer.eval_every=2"],
    "dpo": [*PAIRS, "trainer.type=dpo"],
    "head": [*HEAD, "adapter=null", "optimizer.type=adafactor", "optimizer.head_learning_rate=0.01"],
    "full-muon": ["adapter=null", "optimizer.type=muon_clip", "optimizer.tau=1"],
    "momentum-fp16": ["optimizer.type=sgd", "optimizer.momentum=0.9", "trainer.precision=fp16"],
    "compact": ["adapter=null", "optimizer.compact=true", "trainer.precision=bf16"],
    "quantize_for": ["trainer.quantize_for=fp8"],
    "kto": ["trainer.type=kto"],
    "reward": [*PAIRS, "trainer.type=reward"],
    "embed": ["base_model=./encoder", "trainer.type=embed", PASSAGES],
    "stream": [*PAIRS, "trainer.type=dpo", "data.train.streaming=true"],
    "max_drift": ["trainer.measure_drift=true", "trainer.max_drift=0.001"],
    "images": ["base_model=./seeing", "data.images=images", "trainer.train_vision=projector"],
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", KINDS)
def test_a_race_that_is_stopped_twice_ends_as_the_plain_run_at_its_winning_rate(project, stop, kind):  # noqa: F811
    settings = KINDS[kind]
    save_for_head("bert", project.folder / "encoder")
    if kind == "images":
        vision.save_vlm("qwen3_vl", project.folder / "seeing")
        vision.write_rows(project.folder)
        for name, rows in (("rows.jsonl", ROWS[:24]), ("eval.jsonl", ROWS[24:])):
            project.write_rows([row | {"images": ["abc"[len(row["prompt"]) % 3] + ".png"]} for row in rows], name)

    assert "during the race" in stop(2, *settings).stdout  # in round 1
    assert json.loads(stop(5, *settings, "--json").stdout)["learning_rate"] is None  # in round 2
    trained = json.loads(project.run("train", *settings, "--json").stdout)
    winner = trained["learning_rate"]
    assert result(project) == unbroken(project, *settings, f"{RATE}={winner}")
    assert f"{winner:g} won a race" in trained["advice"][0]
    assert all(name.startswith("step-") and name != "step-0" for name in saved_steps(project))

    # The last loser began where another contender had left the model, and is the plain run at its rate too.
    loser = [entry for entry in project.state()["rate_race"]["contenders"] if entry["rate"] != winner][-1]
    lines, _ = unbroken(project, *settings, f"{RATE}={loser['rate']}")
    losses = [line["loss"] for line in lines if line["split"] == "train"]
    assert len(loser["losses"]) >= 3 and loser["losses"] == losses[: len(loser["losses"])]


@pytest.mark.slow
def test_a_moved_race_with_a_damaged_checkpoint_goes_on_and_is_reported(project, stop):  # noqa: F811
    expected = unbroken(project)
    stop(5)
    shutil.move("run", "moved")
    for path in Path("moved/checkpoints").glob("rate-*/checkpoints/*/progress.json"):
        path.write_text("{}")
    assert "damaged" in project.run("train", "output_dir=moved").stderr
    assert result(project, "moved") == expected

    ftcli("report", "moved")
    page = Path("moved/report.html").read_text().partition("Race of learning rates")[2].partition("<h2>")[0]
    contenders = json.loads(Path("moved/run.json").read_text())["rate_race"]["contenders"]
    assert page.count("<polyline") == len(contenders) and page.count("won") == 1


@pytest.mark.slow
def test_the_winning_rate_stays_when_a_run_resumes_elsewhere_or_grows(project, stop):  # noqa: F811
    project.recipe["optimizer"] |= {"schedule": "constant", "warmup": 1}
    stop(8)
    winner = project.state()["learning_rate"]
    shutil.copytree("run/checkpoints/step-8", "alone/checkpoints/step-8")
    longer = "trainer.max_steps=16"
    said = project.run("train", longer, "--resume-from", "alone/checkpoints/step-8", "output_dir=other").stderr
    assert "Trying" not in said + project.run("train", longer).stderr
    assert result(project) == result(project, "other") == unbroken(project, longer, f"{RATE}={winner}")
    assert project.state()["rate_race"]["winner"] == winner


def test_overwriting_a_race_deletes_its_files_and_no_others(project, stop):  # noqa: F811
    stop(5)
    notes = next(Path("run/checkpoints").glob("rate-*")) / "notes.txt"
    notes.write_text("mine")
    project.run("train", f"{RATE}=1e-3", "--overwrite")
    assert [path for path in Path("run/checkpoints").rglob("*") if path.is_file()] == [notes]


def test_a_contender_that_is_not_finite_loses_and_harms_no_other(project, monkeypatch):
    train = step.Stepper.train

    def overflowing(stepper, number, terms, rate):
        return train(stepper, number, terms, 1e30 if rate > 1.5e-3 else rate)

    monkeypatch.setattr(step.Stepper, "train", overflowing)
    assert "0.002, the loss or gradient became NaN" in project.run("train").stderr
    assert result(project) == unbroken(project, f"{RATE}={project.state()['learning_rate']}")


def test_a_row_that_fails_at_every_rate_is_named(project, monkeypatch):
    def failing(number, totals):
        if number == 2:
            raise NotFiniteError("The loss is not finite on a row.")

    monkeypatch.setattr(step, "_require_finite_loss", failing)
    assert "not finite on a row" in project.run("train", status=1).stderr
    assert project.state()["status"] == "failed"


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("trainer.batch_size=12", "too few steps on new rows"),
        pytest.param("data.train.weight=2", "repeats its rows", marks=pytest.mark.slow),
        pytest.param("data.shuffle=false", "data.shuffle off", marks=pytest.mark.slow),
        pytest.param("data.train={path: eval.jsonl, streaming: true}", "does not count", marks=pytest.mark.slow),
    ],
)
def test_without_a_fair_test_the_default_rate_is_taken(project, setting, said):
    printed = project.run("train", setting, "data.eval=null", "trainer.eval_every=null")
    assert said in printed.stderr and "raced no rates" in printed.stdout
    assert result(project) == unbroken(project, setting, "data.eval=null", "trainer.eval_every=null", f"{RATE}=null")
