"""The losses and gradients of classify, rerank and embed, against transformers and sentence-transformers.

Each test trains one step of plain SGD at a rate of 1, so the change in the saved weights is the gradient.
"""

import pytest
import torch
import torch.nn.functional as F
from conftest import JUDGED, QUERIES, ROWS
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss, ListNetLoss
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss, MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from toys import ENCODERS, assert_same_tensors, gradients, save_for_head
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ftcli.training.runner import ModelRunner

LABELS = ["one", "one two", "one two six"]
TEXTS = [row["text"] for row in ROWS]
BUDGETS = [9999, 1]  # of a micro-batch: the whole step, and a single row


@pytest.fixture
def project(project):
    project.recipe["data"] = {"train": "rows.jsonl"}
    project.recipe["trainer"] |= {"batch_size": len(ROWS), "max_steps": 1}
    project.recipe["optimizer"] = {"type": "sgd", "learning_rate": 1, "momentum": 0, "max_grad_norm": None}
    project.recipe["optimizer"] |= {"schedule": "constant", "warmup": 0, "weight_decay": 0}
    return project


def with_head(project, family, labels=("score",), **changes):
    """Makes the base a model that has its head already, so the reference starts from the same weights."""
    folder = project.folder / "base"
    project.recipe["base_model"] = str(folder)
    save_for_head(family, folder, AutoModelForSequenceClassification, id2label=dict(enumerate(labels)), **changes)
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def assert_step_is(project, model, loss, *overrides):
    """Asserts that a step, at each budget, has this loss and its gradient in the stock model."""
    loss.backward()
    expected = gradients(model)
    for budget in BUDGETS:
        project.run("train", f"trainer.micro_batch_tokens={budget}", "--overwrite", *overrides)
        assert project.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        tuned = dict(type(model).from_pretrained(project.output / "model").named_parameters())
        changes = {name: (weight - tuned[name]).detach() for name, weight in model.named_parameters()}
        assert_same_tensors(changes, {name: torch.zeros_like(change) for name, change in changes.items()} | expected)


@pytest.mark.parametrize(
    "family", ["bert", "llama", "modernbert", *sorted(ENCODERS.keys() - {"bert", "modernbert"}), "gpt2"]
)
@pytest.mark.slow_after(2)
def test_classify_equals_transformers_on_pairs_of_texts(project, family):
    model, tokenizer = with_head(project, family, LABELS)
    seconds = [row["positive"] for row in QUERIES]
    project.write_rows([row | {"second": second} for row, second in zip(ROWS, seconds, strict=True)])
    project.recipe["data"] |= {"prompt": "{text}", "second_text": "{second}", "label": "category"}
    labels = torch.tensor([LABELS.index(row["category"]) for row in ROWS])
    loss = model(**tokenizer(TEXTS, seconds, padding=True, return_tensors="pt"), labels=labels).loss
    assert_step_is(project, model, loss, "trainer.type=classify")


@pytest.mark.parametrize("problem", ["multi_label", "regression", "weights", "multi_label weights"])
def test_each_problem_has_transformers_loss(project, problem):
    words = ["one", "six", "two"]
    overrides = ["trainer.type=classify"]
    if problem == "regression":
        model, tokenizer = with_head(project, "bert", problem_type="regression")
        given = [i / 4 for i in range(len(ROWS))]
        targets = torch.tensor(given)
    elif "multi_label" in problem:
        model, tokenizer = with_head(project, "bert", words, problem_type="multi_label_classification")
        given = [row["category"].split()[i % 2 :] for i, row in enumerate(ROWS)]  # some rows have none
        targets = torch.tensor([[float(word in labels) for word in words] for labels in given])
    else:
        model, tokenizer = with_head(project, "bert", words)
        given = [words[min(i % 5, 2)] for i in range(len(ROWS))]
        targets = torch.tensor([words.index(label) for label in given])
    project.write_rows([{"text": text, "label": label} for text, label in zip(TEXTS, given, strict=True)])
    loss, logits = model(**tokenizer(TEXTS, padding=True, return_tensors="pt"), labels=targets)[:2]
    if "weights" in problem:
        overrides += ["trainer.class_weights={six: 3, two: 0.5}", "trainer.label_smoothing=0.2"]
        weights = torch.tensor([1, 3, 0.5])
        if "multi_label" in problem:
            loss = F.binary_cross_entropy_with_logits(logits, targets * 0.8 + 0.1, pos_weight=weights)
        else:
            loss = F.cross_entropy(logits, targets, weights, label_smoothing=0.2)
    assert_step_is(project, model, loss, *overrides)


@pytest.mark.parametrize(("family", "targets"), [("bert", ["query", "value"]), ("llama", ["q_proj", "v_proj"])])
def test_an_adapter_and_the_head_take_stock_pefts_step(project, family, targets):
    stock, tokenizer = with_head(project, family, LABELS)
    start = {name: weight.clone() for name, weight in stock.state_dict().items()}
    model = get_peft_model(stock, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    model.save_pretrained("theirs")
    project.run("train", "trainer.type=classify", "adapter.path=theirs")

    for part_of_head in (stock.bert.pooler, stock.classifier) if family == "bert" else (stock.score,):
        part_of_head.requires_grad_()
    labels = torch.tensor([LABELS.index(row["category"]) for row in ROWS])
    model(**tokenizer(TEXTS, padding=True, return_tensors="pt"), labels=labels).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    expected = model.merge_and_unload().state_dict()
    tuned = AutoModelForSequenceClassification.from_pretrained(project.output / "model").state_dict()
    assert_same_tensors(*({name: weights[name] - start[name] for name in start} for weights in (tuned, expected)))


def test_a_reward_model_on_an_encoder_reads_the_prompt_and_the_answer_as_a_pair(project):
    model, tokenizer = with_head(project, "bert")
    project.write_rows(JUDGED)
    chosen, rejected = (
        model(**tokenizer(TEXTS, [row[side] for row in JUDGED], padding=True, return_tensors="pt")).logits
        for side in ("chosen", "rejected")
    )
    assert_step_is(project, model, -F.logsigmoid(chosen - rejected).mean(), "trainer.type=reward")


@pytest.mark.parametrize("loss", ["pointwise", "listwise"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_rerank_equals_sentence_transformers(project, family, loss):
    with_head(project, family)
    # The rows have two or three passages, with graded relevance.
    lists = [[row["positive"], *row["negative"][i % 2 :]] for i, row in enumerate(QUERIES)]
    grades = [torch.tensor([1, 0.25, 0][: len(passages)]) for passages in lists]
    rows = zip(TEXTS, lists, grades, strict=True)
    project.write_rows([{"query": text, "docs": docs, "grades": of_row.tolist()} for text, docs, of_row in rows])
    project.recipe["data"] |= {"passages": "{docs}", "label": "grades"}

    reranker = CrossEncoder(project.recipe["base_model"], device="cpu")
    if loss == "listwise":  # ListNet takes the softmax of its labels
        expected = ListNetLoss(reranker)([TEXTS, lists], [of_row.log() for of_row in grades])
    else:
        pairs = [(text, passage) for text, passages in zip(TEXTS, lists, strict=True) for passage in passages]
        expected = BinaryCrossEntropyLoss(reranker)(list(map(list, zip(*pairs, strict=True))), torch.cat(grades))
    assert_step_is(project, reranker.model, expected, "trainer.type=rerank", f"trainer.loss={loss}")


def embedder(project, family, pooling, include_prompt=True, **settings):
    """Makes the base an embedding model that sentence-transformers has saved."""
    folder = save_for_head(family, project.folder / "bare")
    modules = [Transformer(str(folder)), Pooling(32, pooling, include_prompt=include_prompt)]
    model = SentenceTransformer(modules=modules, device="cpu", **settings).eval()
    model.save(str(project.folder / "base"), create_model_card=False)
    project.recipe |= {"base_model": "./base"}
    project.recipe["trainer"]["type"] = "embed"
    return model


@pytest.mark.parametrize(
    ("family", "pooling", "include_prompt", "sizes"),
    [
        ("bert", "mean", True, []),
        ("llama", "lasttoken", True, [8, 16]),
        ("bert", "mean", False, [8]),
        ("modernbert", "cls", True, []),
        ("llama", "weightedmean", False, []),
    ],
)
@pytest.mark.slow_after(3)
def test_embed_equals_sentence_transformers(project, family, pooling, include_prompt, sizes):
    prompts = {"query": "Question:", "document": "Answer: yes."}
    model = embedder(project, family, pooling, include_prompt, prompts=prompts)
    project.write_rows(QUERIES)
    passages = zip(*([row["positive"], *row["negative"]] for row in QUERIES), strict=True)
    features = [model.preprocess(TEXTS, prompt=prompts["query"])]
    features += [model.preprocess(list(column), prompt=prompts["document"]) for column in passages]
    loss = MatryoshkaLoss(model, MultipleNegativesRankingLoss(model, scale=1 / 0.1), [32, *sizes])(features, None)
    assert_step_is(project, model[0].auto_model, loss, f"trainer.matryoshka={sizes}", "trainer.temperature=0.1")


def test_a_text_that_occurs_twice_is_computed_once_and_is_never_its_own_negative(project, monkeypatch):
    model = embedder(project, "bert", "mean")
    rows = [("Hi", "one", "six"), ("Hello", "one", "Hi"), ("Hi", "two", "Hello"), ("billing", "six", "one")]
    negatives = [["six", "Hello"], ["six", "two", "Hi"], ["six", "Hello"], ["one", "two", "Hi", "Hello"]]
    project.write_rows([dict(zip(("query", "positive", "negative"), row, strict=True)) for row in rows])
    losses = []
    for (query, positive, _), others in zip(rows, negatives, strict=True):
        vectors = F.normalize(model(model.preprocess([query, positive, *others]))["sentence_embedding"])
        losses.append(-(vectors[1:] @ vectors[0] / 0.05).log_softmax(0)[0])

    totals, counts = ModelRunner.totals, []
    monkeypatch.setattr(ModelRunner, "totals", lambda self, texts: counts.append(len(texts)) or totals(self, texts))
    assert_step_is(project, model[0].auto_model, torch.stack(losses).mean(), "trainer.batch_size=4")
    assert counts == [6] * len(BUDGETS)
