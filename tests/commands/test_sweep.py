"""`sweep`: what is varied, Optuna's choices and pruning, and a grid that is interrupted and has a trial that fails."""

import json
import math
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import ftcli

from ftcli import evaluate, sweep, validate
from ftcli.commands.sweep import trials as running
from ftcli.commands.sweep.search import Search
from ftcli.commands.sweep.space import Range, space_of

RATE = "optimizer.learning_rate"


def test_commas_part_values_unless_they_are_quoted_or_in_brackets():
    words = ["a=1,2", "b=[q, v],all-linear", "c='x, y'", "d=../rows.jsonl", "e=Q: {text}", "f=1e-5..1e-3"]
    space = space_of(words, has_trials=True)
    assert space.varied == {"a": ["1", "2"], "b": ["[q, v]", "all-linear"], "f": Range("1e-5", "1e-3")}
    assert space.fixed == words[2:5]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"{RATE}=1e-4 data.eval=3", "Nothing is varied"),
        (f"{RATE}=1e-4..1e-3 data.eval=3", "--trials"),
        (f"{RATE}=1e-4,1e-3", "data.eval"),
        (f"{RATE}=1e-4,fast data.eval=3", "cannot be fast"),
        (f"{RATE}=1e-4,1e-3 data.eval=3 --metric los", "Did you mean loss?"),
        ("data.train.limit=4,11 data.eval=2", "would train on"),
        (" ".join(f"trainer.{key}=1,2,3,4,5,6" for key in ("seed", "batch_size", "epochs", "max_steps")), "1,296"),
    ],
)
def test_a_mistake_is_found_before_any_trial(project, words, said):
    assert said in project.run("sweep", *words.split(), status=2).stderr
    assert not Path("run-sweep").exists()


def test_a_wide_space_is_checked_in_as_few_settings_as_a_key_has_values():
    space = space_of([f"key{number}=1,2,3,4,5,6" for number in range(40)] + ["last=a,b"], has_trials=True)
    covering = space.covering()
    assert len(covering) == 6
    assert all({settings[key] for settings in covering} == set(values) for key, values in space.varied.items())


def test_a_sweep_stores_and_shows_no_secret_and_trains_with_it():
    urls = [f"https://ada:hunter2@example.com/rows.csv?id={number}" for number in (1, 2)]
    space = space_of([f"data.train='{urls[0]}','{urls[1]}'", f"data.system='{urls[0]}',Hi"], has_trials=False)
    first, _, third, _ = space.grid()
    assert "hunter2" not in first["data.train"] + third["data.train"] and first != third
    assert first["data.system"] == f"'{urls[0]}'"
    assert space.overrides(third)[0] == f"data.train='{urls[1]}'"


def test_each_trial_gets_gpus_of_its_own(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,1")
    monkeypatch.setattr("ftcli.engines.devices._cuda_works", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    recipe = validate(project.save())
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in running.slots_for(recipe, None)] == list("45671")
    in_pairs = running.slots_for(recipe.updated("engine", processes=2), None)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in in_pairs] == ["4,5", "6,7"]


def test_the_search_closes_in_is_repeatable_and_prunes_what_is_behind_the_median():
    def loss(trial):
        return abs(math.log10(float(trial["settings"][RATE])) + 3)

    search = Search(space_of([f"{RATE}=1e-6..1e-1", "adapter.r=1..4"], True), "loss", lambda t: [loss(t)] * 3, loss)
    trials = []
    for _ in range(16):
        trials.append({"settings": search.suggest(trials), "status": "finished"})
    assert search.suggest(trials[:9]) == trials[9]["settings"] and min(map(loss, trials)) < 0.2
    assert {trial["settings"]["adapter.r"] for trial in trials} <= set("1234")
    assert sorted(float(trial["settings"][RATE]) for trial in trials[:4]) == [4.22e-6, 7.5e-5, 1.33e-3, 2.37e-2]
    poor, good = ({"settings": {RATE: rate}, "status": "waiting"} for rate in ("1e-6", "1e-3"))
    assert search.should_prune(poor, trials, 2) and not search.should_prune(good, trials, 2)
    assert not search.should_prune(poor, trials[:2], 2) and not search.should_prune(poor, trials, 0)


@pytest.mark.slow
def test_an_interrupted_grid_ends_as_unbroken_runs_do_and_survives_a_failure(project):
    project.recipe["data"]["eval"] = 4
    project.recipe["trainer"] |= {"max_steps": 40}
    words = ["sweep", project.save(), f"{RATE}=1e-5,1e30,1e-2", "--json"]
    with subprocess.Popen([sys.executable, "-m", "ftcli", *words], stdout=subprocess.PIPE) as process:
        log = Path("run-sweep/trial-1/metrics.jsonl")
        while process.poll() is None and not (log.exists() and '"train"' in log.read_text()):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert json.loads(process.communicate()[0])["status"] == "stopped" and process.returncode == 143
    result = json.loads(ftcli(*words).stdout)
    best, worse, failed = result["trials"]
    assert (best["number"], worse["number"], failed["status"]) == (3, 1, "failed") and "not finite" in failed["error"]

    project.run("train", f"{RATE}=1e-5")
    ftcli("train", result["best_recipe"], "output_dir=best")
    compared = evaluate("run", against="best", sampling={"max_new_tokens": 1})["metrics"]["loss"]
    for ours, theirs in ((best["value"], "base"), (worse["value"], "tuned"), (worse["from_best"], "change")):
        assert ours == pytest.approx(compared[theirs])
    assert best["within_noise"] and not worse["within_noise"] and "From the best" in Path(result["report"]).read_text()
    assert "trainer.batch_size was 4 and is 2" in ftcli(*words, "trainer.batch_size=2", status=2).stderr


@pytest.mark.slow
def test_a_grids_trials_are_ordered_so_that_they_share_the_loaded_model(project):
    project.recipe["data"]["eval"] = 4
    project.run("sweep", f"{RATE}=1e-3,1e-2", "adapter.r=2,4")
    logs = [Path(f"run-sweep/trial-{number}.log").read_text() for number in (1, 2, 3, 4)]
    assert ["the model that is loaded" in log for log in logs] == [False, False, True, True]
    assert ["the weights that are loaded" in log for log in logs] == [False, True, False, False]


@pytest.mark.slow
def test_optunas_trials_are_evaluated_as_they_go_by_the_metric(project):
    project.recipe["data"]["eval"] = 4
    project.recipe |= {"evaluation": {"choices": "auto"}, "trainer": project.recipe["trainer"] | {"max_steps": 8}}
    (trial,) = sweep(project.recipe, {RATE: "1e-4..1e-2"}, trials=1, metric="log_loss")["trials"]
    logged = project.metrics("eval", Path(trial["run"]))
    assert [line["step"] for line in logged] == [0, 2, 4, 6, 8] and 1e-4 <= float(trial["settings"][RATE]) <= 1e-2
    assert trial["value"]["value"] == pytest.approx(logged[-1]["log_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_ranking_is_made_again_when_its_code_changes_and_a_copied_sweep_uses_the_copy(project, monkeypatch):
    Path("mine.py").write_text("import helper\ndef score(completions, **_): return [helper.VALUE] * len(completions)")
    Path("helper.py").write_text("VALUE = 1")
    project.recipe["data"]["eval"] = 2
    project.recipe["evaluation"] = {"metrics": ["mine.py:score"], "max_new_tokens": 1}

    def value():
        result = sweep(project.path.name, [f"{RATE}=1e-4..1e-3", "trainer.max_steps=1"], trials=1, metric="score")
        return result["trials"][0]["value"]["value"]

    project.save()
    assert value() == 1
    monkeypatch.chdir(shutil.copytree(project.folder, project.folder.with_name("copied-sweep")))
    assert validate("run-sweep/best.yaml").data.train.path == str(Path("rows.jsonl").absolute())
    Path("helper.py").write_text("VALUE = 25")
    assert value() == 25
