"""classify, rerank and embed from `init` to an export, together with the other commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from conftest import JUDGED, QUERIES, ROWS, ftcli
from scipy.stats import pearsonr, spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn import metrics as sklearn
from toys import CHATML, save_for_head
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, pipeline

from ftcli import evaluate, export, generate, report, sweep
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401

TEXTS = [row["text"] for row in ROWS]
LABELS = [row["category"] for row in ROWS]
TRAINING_ROWS = {"classify": ROWS, "rerank": QUERIES, "embed": QUERIES, "reward": JUDGED}
# A decoder starts as a chat model, with an adapter. Its head is saved with neither the template nor the adapter.
FAMILIES = ["bert", "llama"]


@pytest.fixture
def project(project):
    project.recipe["data"] = {"train": "rows.jsonl", "eval": "rows.jsonl", "on_overlap": "keep"}
    project.recipe["optimizer"] = {"learning_rate": 0.003}
    project.recipe["trainer"]["epochs"] = 2
    return project


def prepare(project, trainer, family="bert", rows=None, **changes):
    is_decoder = family == "llama"
    auto_class, template = (AutoModelForCausalLM, CHATML) if is_decoder else (AutoModel, None)
    save_for_head(family, project.folder / "base", auto_class, template, **changes)
    project.recipe |= {"base_model": "./base", "adapter": {"r": 2} if is_decoder else None}
    project.recipe["trainer"]["type"] = trainer
    project.write_rows(rows or TRAINING_ROWS[trainer])


def trained_and_exported(project, *overrides):
    """Trains, and moves the folder. Returns the evaluation, its values of the tuned model, and the export's folder."""
    project.run("train", *overrides)
    logged = project.metrics("eval")[-1]
    moved = Path(shutil.move(project.output, project.folder / "moved"))
    evaluation = evaluate(moved)
    values = {name: compared["tuned"]["value"] for name, compared in evaluation["metrics"].items()}
    assert values == pytest.approx({name: logged[name] for name in values}, rel=1e-4, abs=1e-6)
    export(moved)
    report(moved)
    return evaluation, values, str(moved / "export")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_gives_the_same_labels_everywhere(project, family):
    prepare(project, "classify", family)
    evaluation, values, folder = trained_and_exported(project)
    theirs = [
        {entry["label"]: entry["score"] for entry in row}
        for row in pipeline("text-classification", folder, device="cpu")(TEXTS, top_k=None, batch_size=4)
    ]
    answers = generate("moved", TEXTS)
    assert [answer["generated_probabilities"] for answer in answers] == [pytest.approx(row, abs=1e-5) for row in theirs]

    given = [max(row, key=row.get) for row in theirs]
    assert [answer["generated"] for answer in answers] == given
    assert values["accuracy"] == pytest.approx(sklearn.accuracy_score(LABELS, given))
    assert values["macro_f1"] == pytest.approx(sklearn.f1_score(LABELS, given, average="macro"))
    of_classes = {entry["label"]: entry["f1"] for entry in evaluation["classes"]}
    assert [of_classes[label] for label in sorted(of_classes)] == pytest.approx(
        sklearn.f1_score(LABELS, given, average=None)
    )


def test_several_labels_are_scored_as_scikit_learn_does(project):
    prepare(project, "classify")
    _, values, folder = trained_and_exported(project, "data.label_separator=' '")
    words = ["one", "six", "two"]
    chances = pipeline("text-classification", folder, device="cpu")(TEXTS, top_k=None)
    given = [[entry["score"] > 0.5 for entry in sorted(row, key=lambda entry: entry["label"])] for row in chances]
    right = [[word in labels for word in words] for labels in LABELS]
    expected = {f"{mean}_f1": sklearn.f1_score(right, given, average=mean) for mean in ("micro", "macro")}
    assert values == pytest.approx(values | expected | {"accuracy": sklearn.accuracy_score(right, given)})
    project.write_rows(with_labels("one", "one, two"), "joined.jsonl")
    assert "label_separator" in ftcli("evaluate", folder, "--data", "joined.jsonl", status=2).stderr


def test_a_number_is_scored_by_error_and_correlation(project):
    right = [text.count("parcel") / 2 for text in TEXTS]
    prepare(project, "classify", rows=[{"text": text, "score": y} for text, y in zip(TEXTS, right, strict=True)])
    _, values, folder = trained_and_exported(project)
    given = [row["score"] for row in pipeline("text-classification", folder, device="cpu")(TEXTS)]
    assert [answer["score"] for answer in generate("moved", TEXTS)] == pytest.approx(given, abs=1e-5)
    expected = {"rmse": sklearn.root_mean_squared_error(right, given), "mae": sklearn.mean_absolute_error(right, given)}
    expected |= {"pearson": pearsonr(right, given).statistic, "spearman": spearmanr(right, given).statistic}
    assert values == pytest.approx(values | expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reranker_gives_the_same_scores_in_sentence_transformers(project, family):
    prepare(project, "rerank", family)
    _, values, folder = trained_and_exported(project)
    pairs = [(row["query"], passage) for row in QUERIES for passage in (row["positive"], *row["negative"])]
    scores = CrossEncoder(folder, device="cpu").predict(pairs, activation_fn=torch.nn.Identity()).reshape(-1, 3)
    ours = [answer["generated_scores"] for answer in generate("moved", data="rows.jsonl")]
    assert ours == pytest.approx(scores, abs=1e-5)
    assert values["ndcg_at_10"] == pytest.approx(sklearn.ndcg_score([[1, 0, 0]] * len(QUERIES), scores))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_embedding_model_gives_the_same_vectors_and_metrics_in_sentence_transformers(project, family):
    prepare(project, "embed", family)
    further = [f"seven {number}" for number in range(20)]
    project.write_rows([{"passage": text} for text in further], "corpus.jsonl")
    (project.folder / "corpus.txt").write_text("\n".join(further))
    name = "corpus.txt" if family == FAMILIES[0] else "corpus.jsonl"
    _, values, folder = trained_and_exported(project, "trainer.query_prompt='Hi '", f"evaluation.corpus={name}")
    model = SentenceTransformer(folder, device="cpu")
    vectors = np.array([answer["generated_vector"] for answer in generate("moved", TEXTS)])
    assert vectors == pytest.approx(model.encode_query(TEXTS), abs=1e-5)

    corpus = [*further, *(text for row in QUERIES for text in (row["positive"], *row["negative"]))]
    relevant = {row["query"]: {row["positive"]} for row in QUERIES}
    theirs = InformationRetrievalEvaluator({text: text for text in TEXTS}, {text: text for text in corpus}, relevant)
    expected = {name.removeprefix("cosine_").replace("@", "_at_"): value for name, value in theirs(model).items()}
    del values["loss"]
    assert values == pytest.approx({name: expected[name] for name in values})


def test_a_reward_model_on_an_encoder_scores_as_its_export_does(project):
    prepare(project, "reward")
    *_, folder = trained_and_exported(project)
    (theirs,) = CrossEncoder(folder, device="cpu").predict([("Hi", "one")], activation_fn=torch.nn.Identity())
    assert generate("moved", "Hi", answer="one")[0]["score"] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("trainer", "family", "extra"),
    [
        ("classify", "bert", ["optimizer.head_learning_rate=0.01"]),
        ("embed", "bert", ["data.train={path: rows.jsonl, streaming: true}", "trainer.max_steps=5"]),
        ("classify", "llama", ["data.train={path: rows.jsonl, streaming: true}", "trainer.max_steps=5"]),
        ("rerank", "llama", ["trainer.loss=listwise", "base_model={name: ./base, quantization: nf4}"]),
        ("rerank", "bert", ["optimizer.type=muon", "trainer.keep_best=ndcg_at_10", "trainer.eval_every=1"]),
        ("embed", "modernbert", ["adapter.r=2", "trainer.activation_checkpointing=true", "trainer.precision=bf16"]),
    ],
)
@pytest.mark.slow_after(2)
def test_stop_and_resume_is_exact(project, stop, trainer, family, extra):  # noqa: F811
    prepare(project, trainer, family, hidden_dropout_prob=0.1)
    stop(2, *extra)
    project.run("train", *extra)
    assert result(project) == unbroken(project, *extra)


def test_a_checkpoint_answers_as_the_model_of_that_step_does(project, stop):  # noqa: F811
    prepare(project, "classify", "llama")
    project.recipe["optimizer"] |= {"schedule": "constant", "warmup": 0}
    stop(2)
    project.run("train", "trainer.max_steps=2", "output_dir=short")
    ours, expected = (generate(model, "Hi")[0] for model in ("run/checkpoints/step-2", "short"))
    assert ours["generated_probabilities"] == pytest.approx(expected["generated_probabilities"], abs=1e-5)


@pytest.mark.slow
def test_a_sweep_ranks_classifiers_by_accuracy(project):
    rows = [{"text": f"{word} {number}", "label": word} for number in range(20) for word in ("billing", "account")]
    prepare(project, "classify", rows=rows)
    found = sweep(project.save(), ["optimizer.learning_rate=0,0.003", "trainer.epochs=4", "data.eval=10"])
    best, other = (trial["value"]["value"] for trial in found["trials"])
    assert found["metric"] == "accuracy" and best > other
    assert best == pytest.approx(evaluate(found["trials"][0]["run"])["metrics"]["accuracy"]["tuned"]["value"])


def test_a_classifier_keeps_its_head_for_the_same_labels_and_gets_a_new_head_for_others(project):
    prepare(project, "classify")
    project.run("train", "output_dir=first")
    project.run("train", "base_model=./first/model")
    assert project.metrics("eval")[0]["loss"] == project.metrics("eval", project.folder / "first")[-1]["loss"]
    renamed = "data.map={category: {one: a, one two: b, one two six: c}}"
    assert (
        "output layer is reinitialised"
        in project.run("train", "base_model=./first/model", renamed, "--overwrite").stderr
    )
    assert project.metrics("eval")[0]["loss"] == pytest.approx(np.log(3), abs=0.2)
    config = AutoModelForSequenceClassification.from_pretrained(project.output / "model").config
    assert config.id2label == {0: "a", 1: "b", 2: "c"}


@pytest.mark.parametrize(
    ("rows", "family", "trainer", "said"),
    [
        (ROWS * 2, "llama", "sft", "--trainer classify trains a classifier"),
        (ROWS, "bert", "classify", ""),
        ([{"text": text, "label": len(text) % 2} for text in TEXTS], "bert", "classify", "data.map"),
        (QUERIES, "bert", "embed", ""),
        (JUDGED, "bert", "reward", ""),
    ],
)
def test_init_writes_a_recipe_that_suits_the_rows_and_the_model(project, rows, family, trainer, said):
    prepare(project, "classify", family, rows)
    assert said in ftcli("init", "rows.jsonl", "--base-model", "./base", "-o", "first.yaml").output
    assert yaml.safe_load(Path("first.yaml").read_text())["trainer"].get("type", "sft") == trainer
    assert json.loads(ftcli("preprocess", "first.yaml", "--json").stdout)["eval"]["used"] > 0


def test_init_chooses_the_listwise_loss_for_grades(project):
    prepare(project, "rerank", rows=[{"q": text, "found": ["one", "two"], "grade": [3, 0]} for text in TEXTS])
    columns = ["--query", "q", "--passages", "found", "--label", "grade"]
    ftcli("init", "rows.jsonl", "--trainer", "rerank", "--base-model", "./base", *columns, "-o", "first.yaml")
    assert yaml.safe_load(Path("first.yaml").read_text())["trainer"]["loss"] == "listwise"
    ftcli("preprocess", "first.yaml")


def test_labels_that_cannot_be_learnt_are_named_with_their_place(project):
    prepare(project, "classify", rows=[*ROWS, {"text": "Hi", "category": "rare"}])
    project.write_rows([ROWS[0], {"text": "Hello", "category": "unseen"}], "test.jsonl")
    said = " ".join(project.run("train", "data.eval=test.jsonl").stderr.split())
    assert "too few to learn from: rare (rows.jsonl:12)" in said
    assert "count as missed: unseen (test.jsonl:2)" in said
    assert project.metrics("eval")[-1]["accuracy"] <= 0.5


def with_labels(*labels):
    return [{"text": text, "label": labels[index % len(labels)]} for index, text in enumerate(TEXTS)]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (("0,5", "1,5"), "may be a number, or several labels"),
        (("card", "card, rate", "rate"), "may be one label, or several"),
        (("card", "rate", "CARD"), "differ only in case"),
    ],
)
def test_labels_that_can_be_read_in_two_ways_are_not_made_into_classes(project, labels, said):
    prepare(project, "classify", rows=with_labels(*labels))
    assert said in project.run("preprocess", status=2).stderr


def test_a_whole_number_is_one_class_however_it_is_written(project):
    prepare(project, "classify", rows=with_labels("5", "10.0", "5.0", "10"))
    assert project.report()["classes"]["labels"] == ["5", "10"]


def test_a_classifier_of_single_texts_is_given_no_pairs(project):
    prepare(project, "classify")
    project.write_rows([{"premise": "Hi", "hypothesis": "Hello", "label": "one"}], "pairs.jsonl")
    assert "pairs of texts" in project.run("preprocess", "data.eval=pairs.jsonl", status=2).stderr
    project.run("train", "trainer.epochs=1")
    assert "pairs of texts" in ftcli("evaluate", "run", "--data", "pairs.jsonl", status=2).stderr
    assert "single texts" in ftcli("generate", "run", "Hi", "--answer", "Hello", status=2).stderr


@pytest.mark.parametrize("trainer", ["rerank", "embed"])
def test_a_query_with_no_positive_is_left_out_and_named(project, trainer):
    prepare(project, trainer, rows=[*QUERIES, QUERIES[0] | {"query": "Hi", "positive": []}])
    said = " ".join(project.run("preprocess").output.split())
    assert "a query with no positive passage" in said and "rows.jsonl:12" in said


@pytest.mark.parametrize("trainer", ["classify", "rerank"])
def test_gguf_is_refused_where_llama_cpp_would_compute_something_else(project, trainer):
    prepare(project, trainer)
    project.run("train", "trainer.epochs=1")
    assert "llama.cpp does not" in ftcli("export", "run", "--format", "gguf", status=2).stderr


def test_an_encoder_is_refused_wherever_text_is_to_be_written(project):
    prepare(project, "classify")
    assert (
        "classify"
        in project.run(
            "preprocess", "trainer.type=sft", "data.prompt={text}", "data.completion={category}", status=2
        ).stderr
    )
    assert "writes no text" in ftcli("generate", "./base", "Hi", status=2).stderr
    project.run("train")
    assert "writes no text" in ftcli("chat", "run", status=2).stderr
    assert "writes no text" in ftcli("generate", "run", "Hi", "--temperature", 1, status=2).stderr
