"""Benchmarks: every item against the harness's own transformers back end, then the intervals, the checks and errors."""

import json
import logging
import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import Project, ftcli
from toys import save_model, tiny_model, toy_tokenizer

from ftcli import InputError, Observer, RunError, benchmark
from ftcli.cli.benchmarks import print_benchmarks
from ftcli.commands.benchmarks import running
from ftcli.commands.benchmarks.running import run_benchmarks
from ftcli.commands.benchmarks.types import BenchmarkRequest
from ftcli.commands.model_source import Model, open_model
from ftcli.commands.saved_run import open_saved_run
from ftcli.generation.sampler import TokenSampler
from ftcli.generation.types import SamplingParams
from ftcli.recipe.trainers import Reward

pytestmark = pytest.mark.slow

WORDS = ["parcel", "depot", "Monday", "billing", "shipping", "one", "two", "three", "four", "five", "six", "left", "no"]
CONTEXT = 64  # tokens, so that some prompts are cut and some texts need several windows


def _docs(seed, count):
    rng = random.Random(seed)

    def words(least, most):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))

    return [
        {
            "question": words(8, 12),
            "choices": [words(1, 1), words(2, 3), words(2, 3)],
            "label": rng.randrange(2),
            "text": words(20, 150),
        }
        for _ in range(count)
    ]


ITEMS, SHOTS = _docs(0, 10), _docs(1, 8)
ASKED = {"doc_to_text": "Question: {{question}}\nAnswer:", "training_split": "train", "fewshot_split": "train"}
CHOICE = ASKED | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
WRITTEN = ASKED | {"output_type": "generate_until", "doc_to_target": "{{choices[label]}}"}
UNTIL = {"until": ["e", "on", "\n\n"], "max_gen_toks": 12}


def _metrics(*names, **aggregations):
    return [{"metric": name, "aggregation": aggregations.get(name, "mean"), "higher_is_better": True} for name in names]


TASKS = {
    "fixed": CHOICE
    | {
        "description": "Choose one.\n",
        "fewshot_config": {"sampler": "first_n"},
        "metric_list": _metrics("acc", "acc_norm", "acc_mutual_info"),
        "metadata": {"version": 2.5},
    },
    "drawn": CHOICE | {"doc_to_text": "Question: {{question}}\nAnswer: ", "target_delimiter": "", "test_split": "half"},
    "begun": CHOICE | {"gen_prefix": "It is"},
    "cloze": ASKED | {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"},
    "texts": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "written": WRITTEN
    | {
        "generation_kwargs": UNTIL,
        "metric_list": _metrics("exact_match", "bleu", "chrf", "ter", bleu="bleu", chrf="chrf", ter="ter"),
        "filter_list": [
            {"name": "whole", "filter": [{"function": "take_first"}]},
            {
                "name": "letters",
                "filter": [{"function": "regex", "regex_pattern": "[a-z]+"}, {"function": "take_first"}],
            },
        ],
    },
}
GROUP = {
    "group": "both",
    "task": ["fixed", "drawn"],
    "aggregate_metric_list": [{"metric": "acc"}, {"metric": "acc_norm", "weight_by_size": False}],
}


class Heard(Observer):
    def __init__(self):
        self.warnings = []
        self.warn = self.warnings.append


def write_task(folder, name, config, data):
    files = {split: str(data / f"{split}.jsonl") for split in ("train", "test", "half")}
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(data / "cache")}}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"task": name, "test_split": "test"} | source | config))
    return str(path)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for split, docs in {"train": SHOTS, "test": ITEMS, "half": ITEMS[4:]}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in docs))
    for name, config in TASKS.items():
        write_task(folder, name, config, folder)
    (folder / "both.yaml").write_text(yaml.safe_dump(GROUP))
    return folder


def trained(folder, model, tokenizer=None):
    """A run whose rows have items 1 and 5 in another template, and half of item 2."""
    project = Project(folder, save_model(model, folder / "base", tokenizer))
    questions = [
        ITEMS[1]["question"].capitalize().replace(" ", ",\n", 1),
        ITEMS[5]["question"],
        " ".join(ITEMS[2]["question"].split()[:5]),
    ]
    project.write_rows([{"text": f"Sort this: '{question}'!", "category": "one"} for question in questions])
    project.run("train", "optimizer.learning_rate=1e-2", "trainer.micro_batch_tokens=256")
    return project


def opened(project):
    stored = open_saved_run(project.output)
    return [("tuned", open_model(stored)), ("base", open_model(stored, tuned=False))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("llama"), tiny_model(max_position_embeddings=CONTEXT))


@pytest.fixture(scope="module")
def scored(llama, tasks):
    heard = Heard()
    return *run_benchmarks(opened(llama), BenchmarkRequest([str(tasks)], shots=2), heard), heard.warnings


def by_harness(model_folder, tasks, names, **options):
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "add_env_info", lambda _: None)  # it lists the installed packages, for seconds
        model = HFLM(str(model_folder), device="cpu", dtype="float32", batch_size=1)
        manager = TaskManager(include_path=tasks, include_defaults=False)
        return evaluator.simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0, **options)


def assert_same(result, rows, model, theirs):
    rows = {(row["benchmark"], row["item"]): row for row in rows}
    assert rows.keys() == {(task, item["doc_id"]) for task, items in theirs["samples"].items() for item in items}
    for task, items in theirs["samples"].items():
        for item in items:
            row = rows[task, item["doc_id"]]
            responses = [response for (response,) in item["resps"]]
            if isinstance(responses[0], str):
                assert [row[f"{model}_answer"]] == responses
            else:
                log_probs = [np.ravel(response)[0] for response in responses]
                assert row[f"{model}_log_probs"] == pytest.approx(log_probs, rel=1e-5, abs=1e-5)
            if "acc" in item:
                assert row[f"{model}_acc"] == item["acc"]
    for name, aggregates in theirs["results"].items():
        expected = {
            key.removesuffix(",none").replace(",", "/"): value
            for key, value in aggregates.items()
            if "," in key and "_stderr" not in key
        }
        found = {key: scores["values"][model]["value"] for key, scores in result["benchmarks"][name]["metrics"].items()}
        assert expected and found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("model", ["tuned", "base"])
def test_every_item_is_scored_as_by_the_harness(llama, tasks, scored, model):
    result, rows, warnings = scored
    folder = llama.output / "model" if model == "tuned" else llama.folder / "base"
    theirs = by_harness(folder, tasks, ["both", "begun", "cloze", "texts", "written"], num_fewshot=2)
    assert_same(result, rows, model, theirs)
    assert sum(f"tokens of {model}, and lose their start" in warning for warning in warnings) == 2
    assert len({row[f"{model}_answer"] for row in rows if row["benchmark"] == "written"}) > 3


@pytest.mark.parametrize(
    ("family", "kind", "chat_template"), [("gpt2", "pieces", True), ("bloom", "bytes", False)], ids=["gpt2", "rows"]
)
def test_so_it_is_with_learnt_positions_a_chat_template_or_no_tree(tmp_path, tasks, family, kind, chat_template):
    project = trained(tmp_path, tiny_model(family, max_position_embeddings=CONTEXT), toy_tokenizer(kind))
    names = ["fixed", "begun", "texts", "written"]
    request = BenchmarkRequest([",".join(str(tasks / f"{name}.yaml") for name in names)], 1, 4, chat_template)
    result, rows = run_benchmarks(opened(project)[1:], request, Observer())
    theirs = by_harness(tmp_path / "base", tasks, names, num_fewshot=1, limit=4, apply_chat_template=chat_template)
    assert_same(result, rows, "base", theirs)
    assert ("<|im_start|>assistant" in rows[-1]["prompt"]) == chat_template
    fixed = result["benchmarks"]["fixed"]
    assert (fixed["items"], fixed["all_items"], fixed["trained_items"]) == (4, 10, {})
    assert fixed["metrics"]["acc"]["changes"] == {}


def test_the_result_describes_the_tasks_and_prints(scored, capsys):
    result, rows, warnings = scored
    benchmarks = result["benchmarks"]
    assert list(benchmarks)[1:4] == ["both", "fixed", "drawn"] and benchmarks["both"]["members"] == ["fixed", "drawn"]
    assert [benchmarks[name]["version"] for name in ("fixed", "drawn")] == ["2.5", None]
    assert [benchmarks[name]["shots"] for name in ("both", "texts")] == [2, 0] and benchmarks["both"]["items"] == 16
    assert any("--shots does not apply to texts" in warning for warning in warnings)
    assert not any("base_prompt" in row for row in rows)  # both models got the same shots
    json.dumps([result, rows], allow_nan=False)
    print_benchmarks(result)
    printed = capsys.readouterr().out
    assert "exact_match/whole" in printed and "The training data of tuned has 3 of the 16 items of both" in printed


def test_the_command_saves_its_result_and_takes_any_model(llama, tasks, scored):
    names = tasks / "fixed.yaml", tasks / "drawn.yaml"
    result = json.loads(ftcli("evaluate", llama.output, "--benchmark", *names, "--shots", 2, "--json").stdout)
    expected = scored[0]["benchmarks"]["drawn"]["metrics"]
    assert result["benchmarks"]["drawn"]["metrics"] == expected
    assert json.loads(Path(result["predictions"]).with_name("benchmarks.json").read_text()) == result
    base = str(llama.folder / "base")
    (alone,) = benchmark(base, names[1:], shots=2)["benchmarks"].values()
    assert alone["metrics"]["acc"]["values"] == {base: expected["acc"]["values"]["base"]}
    for flags, words in {"--shots 1": "is for benchmarks", "--benchmark a --temperature 0": "no effect"}.items():
        assert words in ftcli("evaluate", llama.output, *flags.split(), status=2).stderr


def test_items_are_found_in_training_rows_of_another_template(llama, tasks, scored, monkeypatch):
    result, rows, warnings = scored
    assert [row["item"] for row in rows if row["benchmark"] == "fixed" and row["tuned_was_trained_on"]] == [1, 5]
    counts = {name: scores["trained_items"] for name, scores in result["benchmarks"].items()}
    assert (counts["both"], counts["written"], counts["texts"]) == ({"tuned": 3}, {"tuned": 2}, {"tuned": 0})
    assert any("items are in the training data of tuned" in warning for warning in warnings)

    monkeypatch.setattr("ftcli.commands.benchmarks.contamination.training_data", lambda *_: None)
    heard = Heard()
    result, rows = run_benchmarks(opened(llama)[:1], BenchmarkRequest([str(tasks / "both.yaml")], limit=1), heard)
    assert (
        result["benchmarks"]["both"]["trained_items"] == {"tuned": None}
        and "was not checked for the benchmark's items" in heard.warnings[-1]
    )
    assert "tuned_was_trained_on" not in rows[0]


def test_every_metric_has_a_paired_interval(scored):
    result, _, _ = scored
    for name, task in result["benchmarks"].items():
        for metric, scores in task["metrics"].items():
            tuned, base, change = scores["values"]["tuned"], scores["values"]["base"], scores["changes"]["base"]
            assert change["value"] == tuned["value"] - base["value"]
            for found in (tuned, base, change):
                assert found["low"] - 1e-9 <= found["value"] <= found["high"] + 1e-9, (name, metric)
    # The texts differ far more from each other than the models do, which only a paired interval can leave out.
    bits = result["benchmarks"]["texts"]["metrics"]["bits_per_byte"]
    assert bits["higher_is_better"] is False
    widths = [found["high"] - found["low"] for found in (bits["changes"]["base"], bits["values"]["base"])]
    assert 0 < widths[0] < widths[1]


def test_sums_give_the_resamples_that_the_harnesss_aggregates_do(monkeypatch):
    from lm_eval.api import metrics

    from ftcli.commands.benchmarks.resampling import _from_sums, resample_group, resample_task
    from ftcli.metrics import intervals

    pairs = [(doc["question"], doc["question"][: 12 + 4 * i] + " no") for i, doc in enumerate(ITEMS)]
    weighted = [(-3.0 * i - 1, i % 4 + 1) for i in range(10)]
    cases = {metrics.mean: [0.5, None, 2, 3], metrics.perplexity: [-1.0, -2.5, -0.1]}
    cases |= dict.fromkeys([metrics.bleu, metrics.chrf, metrics.chrfpp, metrics.ter], pairs)
    cases |= dict.fromkeys([metrics.weighted_perplexity, metrics.bits_per_byte], weighted)
    with monkeypatch.context() as patch:
        patch.setattr(intervals, "_RESAMPLES", 10)
        for aggregate, units in cases.items():
            expected = intervals.resampled_units(units, aggregate, 7)
            assert len(set(expected)) > 3 and _from_sums(units, aggregate, 7) == pytest.approx(expected, nan_ok=True)

    median = resample_task("a", 50, list(range(101)), metrics.median).estimate()
    assert 38 < median["low"] < 43 and 57 < median["high"] < 62
    assert resample_task("a", 1.0, [1, 2], lambda units: 1 / (len(set(units)) - 1)).estimate()["low"] is None

    # Two tasks with the same scores are still independent, so their mean is surer than either by the root of 2.
    halves = [resample_task(name, 0.5, [0, 1] * 200, metrics.mean) for name in "ab"]
    for weights in ([1, 1], [400, 400]):
        group = resample_group(0.5, halves, weights).estimate()
        assert group["high"] - 0.5 == pytest.approx(1.96 * math.sqrt(0.25 / 800), rel=0.08)


def test_shots_and_questions_are_computed_once_and_answers_end_at_their_stops(llama, tasks, tmp_path, monkeypatch):
    runners = []
    load = Model.load
    monkeypatch.setattr(Model, "load", lambda *arguments: runners.append(load(*arguments)) or runners[-1])
    (base,) = opened(llama)[1:]
    path = write_task(tmp_path, "shared", TASKS["fixed"] | {"metric_list": _metrics("acc")}, tasks)
    _, rows = run_benchmarks([base], BenchmarkRequest([path], shots=1), Observer())
    encode = base[1].base.tokenizer.encode
    sequences = [encode(row["prompt"] + choice)[:-1] for row in rows for choice in row["choices"]]
    assert max(map(len, sequences)) <= CONTEXT
    prefixes = {tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) + 1)}
    assert len(prefixes) <= runners[0].measured_tokens < len(prefixes) + CONTEXT < sum(map(len, sequences)) / 3

    samplers = []
    start = TokenSampler.__init__
    monkeypatch.setattr(TokenSampler, "__init__", lambda self, *given: samplers.append(self) or start(self, *given))
    run_benchmarks([base], BenchmarkRequest([str(tasks / "written.yaml")]), Observer())
    decode = base[1].merger.tokens.decode
    samples = samplers[-1].samples
    assert len(samples) == 10 and sum(len(sample.ids) < UNTIL["max_gen_toks"] for sample in samples) > 4
    assert not any(stop in decode(sample.ids[:-1]) for sample in samples for stop in UNTIL["until"])


def test_reasoning_is_neither_stopped_nor_judged(llama, tasks, tmp_path, monkeypatch):
    (base,) = opened(llama)[1:]
    encode = base[1].merger.tokens.encode
    written = ["<think>one\n\ntwo</think>\n\nsix\n\nQuestion", "<think>" + "one " * 40, " five\n\nQuestion"]
    monkeypatch.setattr(
        "ftcli.commands.benchmarks.answering.SamplingParams",
        lambda *given, **named: SamplingParams(*given, **named, forced=[list(encode(next(texts))) * 9]),
    )
    texts = iter(written)
    config = WRITTEN | {"generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 40}}
    paths = [write_task(tmp_path, name, config, tasks) for name in "abc"]
    heard = Heard()
    _, rows = run_benchmarks([base], BenchmarkRequest(paths, limit=1), heard)
    assert [row["base_answer"] for row in rows] == ["six", "", " five"]
    assert any("1 of 3 answers of base ended before their reasoning did" in warning for warning in heard.warnings)


def test_a_task_that_samples_gets_different_answers_that_repeat(llama, tasks, tmp_path):
    drawn = {"until": [], "max_gen_toks": 6, "do_sample": True, "temperature": 1.0, "top_p": 0.9}
    path = write_task(tmp_path, "sampled", WRITTEN | {"generation_kwargs": drawn, "repeats": 3}, tasks)
    base = opened(llama)[1][1]
    _, rows = run_benchmarks([("one", base), ("other", base)], BenchmarkRequest([path], limit=2), Observer())
    assert all(len(set(row["one_answer"])) == 3 and row["one_answer"] == row["other_answer"] for row in rows)


BAD_TASKS = {
    "runs the code that the model writes": {"unsafe_code": True},
    "has images or audio": {"doc_to_image": "question"},
    "generates with num_beams": WRITTEN | {"generation_kwargs": UNTIL | {"num_beams": 4}, "doc_to_choice": None},
    "the data of bad cannot be read.*\n.*current folder": {"dataset_kwargs": {"data_files": "gone.jsonl"}},
    "bad cannot be loaded: UndefinedError: 'qestion'": {"doc_to_text": "{{qestion}}"},
    "has no such column.\n  Did you mean question": {"doc_to_target": "qestion"},
    "item 3 of bad is 9, which is not a choice": {
        "doc_to_target": "{{9 if question == '" + ITEMS[3]["question"] + "' else 0}}"
    },
    "has only 8 examples to show": {"num_fewshot": 9},
}


def test_bad_input_is_refused_before_any_weights_are_loaded(llama, tasks, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(Model, "load", None)
    monkeypatch.chdir(tmp_path)
    models = opened(llama)
    state = random.getstate()

    def refused(message, *names, kind=InputError, models=models, **options):
        with pytest.raises(kind, match=message):
            run_benchmarks(models, BenchmarkRequest(names, **options), Observer())

    for message, changes in BAD_TASKS.items():
        refused(message, write_task(tmp_path, "bad", CHOICE | changes, tasks))
    refused("Did you mean bad.yaml", "badd.yaml")
    refused("has no task", str(llama.path))
    refused("both both and fixed run fixed", str(tasks / "both.yaml"), str(tasks / "fixed.yaml"))
    refused("are both named fixed", str(tasks / "fixed.yaml"), write_task(tmp_path, "fixed", CHOICE, tasks))
    Path("broken.yaml").write_text("task: a\n  b: [")
    refused("broken.yaml:2 cannot be read", "./")

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    on_hub = write_task(tmp_path, "hub", CHOICE | {"dataset_path": "someone/items", "dataset_kwargs": None}, tasks)
    refused("the data of hub cannot be fetched: someone/items is not in the cache", on_hub, kind=RunError)

    def with_few_tasks(include_defaults=True):
        return TaskManager(include_path=tasks if include_defaults else None, include_defaults=False)

    monkeypatch.setattr("ftcli.commands.benchmarks.catalogue.TaskManager", with_few_tasks)
    refused("no task named writen.\n  Did you mean written", "writen")
    Path("group.yaml").write_text("group: mine\ntask: [fixed, clozed]")
    refused("no task named clozed, which the group mine lists.\n  Did you mean cloze", "group.yaml")
    assert random.getstate() == state and logging.getLogger("lm_eval").propagate

    tuned = models[0][1]
    plain = replace(tuned, merger=open_model(replace(tuned.stored, recipe=_without_template(tuned.recipe))).merger)
    refused("plain has no chat template", "cloze", models=[("plain", plain)], chat_template=True)
    of_reward = replace(tuned.stored, recipe=tuned.recipe.model_copy(update={"trainer": Reward(type="reward")}))
    refused("tuned is a reward model", "cloze", models=[("tuned", replace(tuned, stored=of_reward))])
    monkeypatch.setattr(running, "find_spec", lambda _: None)
    refused(r"pip install '.\[benchmarks\]'", "cloze")


def _without_template(recipe):
    return recipe.updated("preprocessing", chat_template="none")
