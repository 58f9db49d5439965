"""Streamed sources, in buffers of a few rows."""

import gzip
import json
import multiprocessing
import shutil
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
from conftest import JUDGED, ROWS, ftcli
from safetensors.torch import load_file
from toys import save_model, tiny_model

from ftcli import RunError, evaluate
from ftcli.build.data import prepare
from ftcli.data import stream_reader, workers
from ftcli.data.sources.remote import RemoteFile
from ftcli.data.stream_state import Position
from ftcli.data.streaming import StreamingDataset
from ftcli.engines.ranks import Ranks
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from tests.data.sources.test_remote_data import parquet
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401
from tests.trainers.test_preference_losses import nudged


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setattr(stream_reader, "BUFFER", (5, 1000))
    monkeypatch.setattr(stream_reader, "SAMPLE", (3, 1000))
    monkeypatch.setattr(stream_reader, "LANES", 2)
    project.recipe["data"]["train"] = {"path": "rows.jsonl", "streaming": True}
    project.recipe["trainer"]["max_steps"] = 5
    return project


def write_shards(project, sizes):
    """Returns the places of the rows."""
    (project.folder / "shards").mkdir()
    for number, size in enumerate(sizes):
        lines = [json.dumps({"text": f"{number} {row}", "category": "one", "odd": row % 2}) for row in range(size)]
        (project.folder / f"shards/{number}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    project.recipe["data"]["train"]["path"] = "shards"
    return [f"{number}.jsonl.gz:{row + 1}" for number, size in enumerate(sizes) for row in range(size)]


def visits(project, *overrides, start=(0, {})):
    """The place of each row that is trained after `start`, and the cursors after each step."""
    project.save()
    _, data = prepare(load_recipe(project.path, overrides), Observer())
    places, cursors = [], {}
    with ExitStack() as stack:
        stream = StreamingDataset(
            data.train, data.order.batch_size, data.order.seed, data.steps, Ranks(torch.device("cpu")), print, stack
        )
        stream.load_state_dict(*start)
        for step in range(start[0] + 1, data.steps + 1):
            places += [example.source for example in stream.examples(step)]
            cursors[step] = json.loads(json.dumps(stream.state_dict(step)))
    assert not multiprocessing.active_children()
    return places, cursors


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow_after(1)
def test_each_pass_has_every_row_once_and_any_step_can_be_gone_on_from(project, seed):
    random = np.random.RandomState(seed)
    rows = write_shards(project, [*random.randint(0, 9, random.randint(1, 6)), 7])
    settings = [f"trainer={{batch_size: 3, max_steps: {len(rows)}, seed: {seed}}}"]
    places, cursors = visits(project, *settings)
    passes = np.reshape(places, (3, -1)).tolist()
    assert all(sorted(one) == sorted(rows) for one in passes) and passes[0] != passes[1] != passes[2]
    for step in random.choice(list(cursors), 4).tolist():
        assert visits(project, *settings, start=(step, cursors[step]))[0] == places[3 * step :]
    assert visits(project, *settings, "trainer.batch_size=1")[0] == places[: len(rows)]


@pytest.mark.slow
def test_the_order_of_the_files_is_shuffled_too(project):
    write_shards(project, [5] * 12)
    firsts = {visits(project, f"trainer.seed={seed}", "trainer.max_steps=1")[0][0][:2] for seed in range(8)}
    assert len(firsts) > 3


def test_weights_are_shares_of_the_rows_and_where_still_filters(project):
    write_shards(project, [40])
    project.recipe["data"]["train"] = [
        {"path": "shards", "streaming": True, "where": {"odd": 1}, "weight": 3},
        {"path": "rows.jsonl", "streaming": True},
    ]
    places, cursors = visits(project, "trainer.max_steps=25")
    assert Counter(place.startswith("rows") for place in places)[True] == pytest.approx(25, abs=1)
    assert all(int(place.rpartition(":")[2]) % 2 == 0 for place in places if not place.startswith("rows"))
    assert cursors[25]["data.train.0"]["dropped"]["left out by where"] >= 70


@pytest.mark.parametrize(
    "trainer", ["{type: sft}", "{type: reward}", "{type: dpo, loss: simpo}", "{type: gkd, teacher: BASE}"]
)
@pytest.mark.slow_after(1)
def test_unshuffled_it_trains_as_the_whole_file_does(project, llama_folder, trainer):
    if "reward" in trainer or "dpo" in trainer:
        project.write_rows(JUDGED)
        project.recipe["data"] = {"train": project.recipe["data"]["train"]}
    settings = [f"trainer={trainer}".replace("BASE", str(llama_folder)), "data.shuffle=false", "trainer.batch_size=3"]
    settings += ["trainer.max_steps=3", *["trainer.sampling.max_new_tokens=3"] * ("gkd" in trainer)]
    assert "100% from rows.jsonl" in project.run("train", *settings).stderr
    assert result(project) == unbroken(project, *settings, "data.train.streaming=false")


def measured(outcome):
    """A run's result, without the tokens that it computed: a reference that is the policy adds its own to those."""
    lines, weights = outcome
    return [line | {"computed_tokens": 0} for line in lines], weights


@pytest.mark.parametrize("reference", ["under the adapter", "a copy of the base", "named"])
@pytest.mark.slow_after(1)
def test_dpo_scores_a_stream_as_it_scores_the_whole_file(project, stop, reference):  # noqa: F811
    project.write_rows(JUDGED[:9])
    project.write_rows(JUDGED[9:], "test.jsonl")
    project.recipe["data"] = {"train": project.recipe["data"]["train"], "eval": "test.jsonl", "shuffle": False}
    project.recipe["trainer"] |= {"type": "dpo", "batch_size": 3, "max_steps": 3}
    project.recipe["optimizer"] = {"learning_rate": 0.01}
    project.recipe["adapter"] = None if reference == "a copy of the base" else {"r": 4}
    if reference == "named":
        project.recipe["trainer"]["reference"] = str(save_model(nudged(tiny_model()), project.folder / "reference"))
    stop(2)
    project.run("train")
    assert measured(result(project)) == measured(unbroken(project, "data.train.streaming=false"))
    assert project.metrics("train")[-1]["loss"] != pytest.approx(np.log(2))
    assert set(load_file(project.folder / "run/reference.safetensors")) == {"eval/pairs"}

    streamed, cached = (project.report(f"data.train.streaming={word}")["memory"] for word in ("true", "false"))
    assert (streamed["weights"] > cached["weights"]) == (reference != "under the adapter")


@pytest.fixture
def grpo(project):
    """Rewards that depend on a column of the row, and are equal in the groups of the odd rows."""
    project.write_rows([{"prompt": f"Question {number}", "odd": number % 2} for number in range(11)])
    code = (
        "def varied(completions, odd, **_):\n    return [0 if o else len(set(c)) for c, o in zip(completions, odd)]\n"
    )
    (project.folder / "rewards.py").write_text(code)
    project.recipe["data"] = {"train": project.recipe["data"]["train"]}
    project.recipe["trainer"] |= {"type": "grpo", "rewards": ["rewards.py:varied"], "batch_size": 3, "group_size": 3}
    project.recipe["trainer"] |= {"beta": 0.1, "updates": 2, "max_steps": 6, "sampling": {"max_new_tokens": 6}}
    project.recipe["optimizer"] = {"learning_rate": 0.01}
    return project


@pytest.mark.slow
def test_grpo_trains_on_a_stream_as_on_the_whole_file(grpo, stop):  # noqa: F811
    grpo.recipe["data"]["shuffle"] = False
    stop(2)
    grpo.run("train")
    assert result(grpo) == unbroken(grpo, "data.train.streaming=false")
    assert (grpo.folder / "run/samples.jsonl").read_text() == (grpo.folder / "unbroken/samples.jsonl").read_text()
    assert grpo.metrics("train")[-1]["kl"] > 0


@pytest.mark.slow
def test_the_spare_prompts_of_a_stream_resume_exactly(grpo, stop):  # noqa: F811
    grpo.recipe["trainer"]["resample"] = 2
    stop(2)
    grpo.run("train")
    assert result(grpo) == unbroken(grpo)
    assert all(line["resampled"] for line in grpo.metrics("train")[2:]) and set(grpo.state()["streamed"]) == {
        "data.train"
    }


def test_stop_and_resume_is_bit_exact(project, stop):  # noqa: F811
    stop(2)
    said = project.run("train")
    assert "has ended after 11 rows" in said.stderr and "data.train: 21 rows read." in said.stdout
    assert project.state()["streamed"] == {"data.train": {"epochs_begun": 2, "read": 21, "truncated": 0, "dropped": {}}}
    assert result(project) == unbroken(project)


@pytest.mark.slow
def test_a_change_that_a_large_corpus_digest_skips_is_seen_on_resuming(project, stop, monkeypatch):  # noqa: F811
    monkeypatch.setattr("ftcli.runs.provenance.contents_digest", lambda corpus: "the same")
    stop(2)
    path = project.folder / "rows.jsonl"
    path.write_text(path.read_text().replace("Question 7", "Question 0"))
    assert "rows.jsonl has changed since this run stopped" in project.run("train", status=1).stderr
    project.write_rows([*ROWS, ROWS[0]])
    assert "data.train has other contents" in project.run("train", status=2).stderr


def test_a_bad_row_further_on_stops_with_a_checkpoint_and_can_be_skipped(project):
    project.write_rows([*ROWS[:10], {"text": "no answer"}, *ROWS])
    assert "rows.jsonl:11" in project.run("train", status=1).stderr
    said = project.run("train", "data.on_error=skip")
    assert "Resuming after step 1" in said.stderr and "1 dropped (bad row)" in said.stdout
    assert "Further on in rows.jsonl: 1 of 5 train rows dropped: bad row" in said.stderr
    assert result(project) == unbroken(project, "data.on_error=skip")


@pytest.mark.parametrize(
    ("late", "override", "words"),
    [
        ({"text": "A document."}, "data.shuffle=true", "rows.jsonl:7: is raw text"),
        (
            {"prompt": "q " * 90, "completion": "a"},
            "preprocessing={global_max_sequence_length: 50, overflow: error}",
            "rows.jsonl:7: has",
        ),
    ],
)
@pytest.mark.slow_after(1)
def test_what_would_have_stopped_a_whole_file_stops_a_stream(project, late, override, words):
    project.write_rows([{"prompt": "q", "completion": "a"}] * 6 + [late])
    project.recipe["data"] = {"train": project.recipe["data"]["train"]}
    assert words in project.run("train", override, status=1).stderr
    assert "dropped (bad row)" in project.run("train", override, "data.on_error=skip").stdout


@pytest.mark.slow
def test_a_run_can_go_on_past_a_file_that_is_cut_off(project, monkeypatch):
    monkeypatch.setattr("ftcli.data.sources.text._BLOCK", 100)
    (project.folder / "rows.json").write_text(json.dumps(ROWS)[:-9])
    settings = ["data.train.path=rows.json"]
    assert "the rest of the file is not read" in project.run("train", *settings, status=1).stderr
    said = project.run("train", *settings, "data.on_error=skip").stderr
    assert "Resuming after step 1" in said and "Further on in rows.json: rows.json:1: is not valid JSON" in said


def test_files_that_have_gone_are_not_read_for_ever(project, monkeypatch):
    def open_without_the_file(stream, *given, open=StreamingDataset.load_state_dict):
        (project.folder / "rows.jsonl").unlink()
        open(stream, *given)

    monkeypatch.setattr(StreamingDataset, "load_state_dict", open_without_the_file)
    assert "rows.jsonl: cannot be read" in project.run("train", "data.on_error=skip", status=1).stderr


def test_a_buffer_is_bounded_by_nested_text_too(project):
    chats = [{"messages": [{"role": role, "content": "x" * 300} for role in ("user", "assistant")]}] * 9
    (project.folder / "chats.parquet").write_bytes(parquet(chats))
    project.recipe["data"] = {"train": {"path": "chats.parquet", "streaming": True}}
    assert visits(project, "trainer={max_steps: 1, batch_size: 1}")[1][1]["data.train"]["read"] == 2


def test_the_plan_allows_for_a_later_row_that_fills_the_limit(project):
    plain, capped = (project.report(*more)["memory"] for more in ([], ["preprocessing.global_max_sequence_length=500"]))
    assert capped["activations"] > 3 * plain["activations"]

    project.write_rows(JUDGED)
    project.recipe["data"] = {"train": project.recipe["data"]["train"]}
    pairs = project.report("preprocessing.global_max_sequence_length=500", "trainer.type=dpo")["memory"]
    assert pairs["activations"] > 1.5 * capped["activations"]  # both answers may fill it


def test_ranks_that_make_different_tokens_stop(project, monkeypatch):
    gather = Ranks.gather

    def with_another_rank(ranks, value):
        is_cursors = isinstance(value, dict) and "data.train" in value
        other = {"data.train": value["data.train"] | {"tokens": "other"}} if is_cursors else None
        return [value, other] if other else gather(ranks, value)

    monkeypatch.setattr(Ranks, "gather", with_another_rank)
    assert "the ranks made different tokens" in project.run("train", status=1).stderr


@pytest.mark.slow
def test_a_spawned_worker_gives_the_same_rows(project, monkeypatch):
    monkeypatch.setattr(stream_reader, "BUFFER", (99, 9999))  # one for the file, as in a process that is not patched
    forked = visits(project)
    monkeypatch.setattr(workers, "_can_fork", lambda: False)
    assert visits(project) == forked


def test_the_dry_run_and_evaluate_say_that_they_have_not_seen_every_row(project):
    assert (project.report()["train"]["is_sample"], project.report()["train"]["read"]) == (True, 3)
    shown = project.run("preprocess").stdout
    assert "These counts are of a sample" in shown and "epoch" not in shown
    assert "only a sample" in project.run("preprocess", "--dump", "all.jsonl", status=2).stderr
    project.run("train", "trainer.max_steps=1")
    project.write_rows([{"text": "Another", "category": "one"}], "other.jsonl")
    assert "was streamed" in ftcli("evaluate", "run", "--data", "other.jsonl").stderr
    assert "can stream" in ftcli("evaluate", "run", "--data", "{path: rows.jsonl, streaming: true}", status=2).stderr


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.max_steps=null", "needs trainer.max_steps"),
        ("trainer.type=kto", "does not work with kto"),
        ("trainer={type: grpo, rewards: [exact_match], max_steps: 2, chord: {}}", "expert rows from a stream"),
        ("trainer.save_every=1 epoch", "is in epochs, and a stream has none"),
        ("data.eval=2", "cannot hold rows out"),
        ("data.eval={path: rows.jsonl, streaming: true}", "not data.train"),
        ("data.deduplicate=true", "does not work on a stream"),
        ("data.train.limit=3", "needs all the rows to sample from"),
        ("data.train.weight=2", "has no effect"),
        ("data.train=[rows.jsonl, {path: rows.jsonl, streaming: true}]", "does not stream"),
    ],
)
def test_keys_that_need_all_the_rows_are_errors(project, override, words):
    assert words in project.run("validate", override, status=2).stderr


def test_evaluation_rows_are_kept_out_of_all_of_a_stream(project):
    places = write_shards(project, [8, 8, 2])
    project.write_rows([{"text": "1 6 ", "category": "six"}], "test.jsonl")
    trained, cursors = visits(project, "data.eval=[shards/2.jsonl.gz, test.jsonl]", "trainer.max_steps=4")
    assert set(trained) == set(places[:16]) - {"1.jsonl.gz:7"}
    assert cursors[4]["data.train"]["dropped"]["same prompt as an eval row"] >= 1


def test_the_first_rows_of_a_stream_do_not_decide_what_is_refused(project):
    rows = [{"text": f"{i}", "category": "one"} for i in range(12)]
    project.write_rows([*rows[:-1], rows[-1] | {"flag": "pii"}])
    project.write_rows(rows[:4], "head.jsonl")
    trained, _ = visits(project, "data.eval=head.jsonl", "data.train.where={flag: {not: pii}}")
    assert set(trained) == {f"rows.jsonl:{line}" for line in range(5, 12)}
    assert "no row's flag is ppi" in project.run("preprocess", "data.train.where={flag: {not: ppi}}", status=2).stderr


def test_a_run_knows_the_labels_and_system_messages_of_all_that_it_streamed(project):
    rows = [{"system": "Sort.", "prompt": f"{i}", "completion": ["one", "two"][i % 2]} for i in range(10)]
    project.write_rows([*rows, {"system": "Other.", "prompt": "my parcel " * 20, "completion": "six"}])
    project.write_rows([rows[0] | {"prompt": "new"}], "test.jsonl")
    project.recipe["data"] = {"train": project.recipe["data"]["train"], "eval": "test.jsonl", "shuffle": False}
    project.run("train", "trainer.max_steps=3", "evaluation={choices: auto, metrics: [log_loss]}")
    state = project.state()
    assert (state["labels"], state["systems"]) == (["one", "six", "two"], ["Sort.", "Other."])
    assert state["data"]["train"]["lengths"]["max"] > 40
    final = evaluate("run")["metrics"]["log_loss"]["tuned"]["value"]
    assert project.metrics("eval")[-1]["log_loss"] == pytest.approx(final, rel=1e-4)
    assert evaluate("run", data=shutil.copy("rows.jsonl", "copy.jsonl"))["trained_rows"] == 11


def test_a_change_beyond_what_was_read_stops_a_resume_and_a_change_under_way_stops_the_run(project):
    project.write_rows(rows := [{"text": f"{i:02}", "category": "one"} for i in range(40)])
    growing = ["trainer.max_steps=1", "optimizer={schedule: constant, warmup: 0}"]
    project.run("train", *growing)
    project.write_rows([*rows[:-1], rows[-1] | {"category": "two"}])
    assert (
        "the corpus of data.train has other" in project.run("train", *growing, "trainer.max_steps=2", status=2).stderr
    )

    _, data = prepare(load_recipe(project.path), Observer())
    origin = data.train.origins[0]
    read = data.train.tokeniser.reader(origin.source, origin.found).endless(0, 0, Position())
    next(read)
    project.write_rows(rows[:20])
    with pytest.raises(RunError, match="changed while it was streamed"):
        next(read)


def test_a_remote_file_that_ends_early_is_a_failure_and_not_the_end():
    fsspec.filesystem("memory").pipe("/short.txt", b"one\ntwo\n")
    with RemoteFile("memory://short.txt", "/short.txt", "short.txt") as file:
        file._file = SimpleNamespace(size=8, readinto=lambda buffer: 0, tell=lambda: 4, close=lambda: None)
        with pytest.raises(RunError, match="ended after 4 of its 8 bytes"):
            file.read()
