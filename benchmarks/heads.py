"""Trains an embedding model and a reranker with ftcli and with sentence-transformers, at equal settings.

python -m benchmarks.heads FOLDER

FOLDER has train.jsonl and test.jsonl, whose rows have `query`, `positive` and a list `negative`. Every tuned model is
scored by sentence-transformers' evaluators. `decoder` times a decoder reranker with and without shared queries.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.without import without
from ftcli.commands.doctor.speed import peak_memory
from ftcli.commands.train import train_on_rank
from ftcli.engines.joining import join
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training.stopping import StopRequest

Row = dict[str, Any]
MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
_RATE = 2e-5
_WARMUP = 0.1
_QUERIES_OF_A_STEP = {"embed": 32, "rerank": 8}
_NEGATIVES = {"embed": 1, "rerank": 3}
_DECODER = "HuggingFaceTB/SmolLM2-135M"
_LONG_QUERY = 4  # passages that are joined to make a long query


def _rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _in_own_process(work: Callable[[], dict[str, float]]) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work).result()


def _train(sections: dict[str, Any], rows: list[Row], folder: Path, left_out: tuple[str, ...] = ()) -> dict[str, float]:
    """Trains with ftcli, without the optimizations in `left_out`. The model is saved in folder/run/model."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    recipe = folder / "recipe.yaml"
    recipe.write_text(json.dumps(sections | {"data": {"train": "rows.jsonl"}, "output_dir": "run"}))
    with without(left_out), join(sharded=False) as ranks:
        outcome = train_on_rank(load_recipe(recipe, []), Request(overwrite=True), ranks, StopRequest(), Observer())
    steps = outcome.history.steps
    seconds = sum(step["seconds"] for step in steps)
    return {"seconds": seconds, "peak GB": peak_memory(ranks.device) / 1e9, "last loss": steps[-1]["loss"]}


def with_ftcli(kind: str, rows: list[Row], seed: int, folder: Path) -> dict[str, float]:
    """Trains one epoch with ftcli."""
    trainer = {"type": kind, "epochs": 1, "batch_size": _QUERIES_OF_A_STEP[kind], "precision": "fp32", "seed": seed}
    optimizer = {"learning_rate": _RATE, "schedule": "linear", "warmup": _WARMUP, "weight_decay": 0, "max_grad_norm": 1}
    return _train({"base_model": MODELS[kind], "trainer": trainer, "optimizer": optimizer}, rows, folder)


def with_sentence_transformers(kind: str, rows: list[Row], seed: int, folder: Path) -> dict[str, float]:
    """Trains one epoch with sentence-transformers' trainer. Its steps have as many texts as ftcli's."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    settings: dict[str, Any] = {"learning_rate": _RATE, "warmup_steps": _WARMUP, "num_train_epochs": 1, "seed": seed}
    settings |= {"output_dir": str(folder), "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    size = _QUERIES_OF_A_STEP[kind]
    trainer: Any
    if kind == "embed":
        embedder = st.SentenceTransformer(MODELS[kind])
        triplets = Dataset.from_list([row | {"negative": row["negative"][0]} for row in rows])
        arguments = st.SentenceTransformerTrainingArguments(
            per_device_train_batch_size=size, batch_sampler="no_duplicates", **settings
        )
        trainer = st.SentenceTransformerTrainer(
            embedder, arguments, triplets, loss=MultipleNegativesRankingLoss(embedder)
        )
    else:
        reranker = st.CrossEncoder(MODELS[kind])
        pairs = [
            {"query": row["query"], "passage": passage, "label": float(passage == row["positive"])}
            for row in rows
            for passage in (row["positive"], *row["negative"])
        ]
        of_pairs = st.CrossEncoderTrainingArguments(
            per_device_train_batch_size=size * (1 + _NEGATIVES[kind]), **settings
        )
        loss = BinaryCrossEntropyLoss(reranker)
        trainer = st.CrossEncoderTrainer(reranker, of_pairs, Dataset.from_list(pairs), loss=loss)
    seconds = trainer.train().metrics["train_runtime"]
    trainer.model.save(str(folder / "run/model"))
    return {"seconds": seconds, "peak GB": peak_memory(trainer.model.device) / 1e9}


def ndcg(kind: str, model: str, rows: list[Row]) -> float:
    """Returns nDCG at 10: of an embedding model among all the rows' passages, and of a reranker among each row's."""
    import sentence_transformers as st
    from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    if kind == "rerank":
        samples = [row | {"positive": [row["positive"]]} for row in rows]
        return float(CrossEncoderRerankingEvaluator(samples)(st.CrossEncoder(model))["ndcg@10"])
    relevant: dict[str, set[str]] = {}
    for row in rows:
        relevant.setdefault(row["query"], set()).add(row["positive"])
    corpus = {text: text for row in rows for text in (row["positive"], *row["negative"])}
    evaluator = InformationRetrievalEvaluator({query: query for query in relevant}, corpus, relevant)
    return float(evaluator(st.SentenceTransformer(model))["cosine_ndcg@10"])


def compare(kind: str, train: list[Row], test: list[Row], seeds: int, folder: Path) -> None:
    """Prints the base model's nDCG, and each tool's nDCG, time and memory for each seed."""
    rows = [row | {"negative": row["negative"][: _NEGATIVES[kind]]} for row in train]
    print(f"{kind}, base: nDCG {ndcg(kind, MODELS[kind], test):.4f}", flush=True)
    for seed in range(seeds):
        for tool in (with_ftcli, with_sentence_transformers):
            with tempfile.TemporaryDirectory(dir=folder) as work:
                figures = _in_own_process(partial(tool, kind, rows, seed, Path(work)))
                score = ndcg(kind, f"{work}/run/model", test)
            print(f"{kind}, {tool.__name__}, seed {seed}: nDCG {score:.4f}", figures, flush=True)


def time_decoder(train: list[Row], folder: Path) -> None:
    """Prints the time of two steps of two long queries with 8 passages each: on the tree, and as padded rows."""
    passages = list(dict.fromkeys(row["positive"] for row in train))
    size = _LONG_QUERY + 8
    groups = [passages[start : start + size] for start in range(0, 4 * size, size)]
    rows = [{"query": " ".join(texts[8:]), "positive": texts[0], "negative": texts[1:8]} for texts in groups]
    precision = "bf16" if torch.cuda.is_available() else "fp32"
    trainer = {"type": "rerank", "loss": "pointwise", "epochs": 1, "batch_size": 2, "precision": precision}
    sections = {"base_model": _DECODER, "adapter": {"r": 16}, "trainer": trainer}
    for name, left_out in {"tree": (), "row by row": ("prefix_tree", "token_dedup")}.items():
        print(f"decoder, {name}:", _in_own_process(partial(_train, sections, rows, folder, left_out)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=[*MODELS, "decoder"])
    parser.add_argument("--rows", type=int, help="train on only the first rows")
    parser.add_argument("--seeds", type=int, default=1)
    asked = parser.parse_args()
    train = _rows(asked.data / "train.jsonl")[: asked.rows]
    with tempfile.TemporaryDirectory() as scratch:
        for kind in asked.only:
            if kind == "decoder":
                time_decoder(train, Path(scratch))
            else:
                compare(kind, train, _rows(asked.data / "test.jsonl"), asked.seeds, Path(scratch))


if __name__ == "__main__":
    main()
