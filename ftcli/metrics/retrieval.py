"""Measures a reranker or an embedding model by where it ranks each query's positive passages.

Rows with the same query count once, with all their passages. A reranker ranks only those, and an embedding model ranks
every passage of the rows and of any corpus.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ftcli.data.example import Example, one_by_one
from ftcli.errors import InputError
from ftcli.forward.transfer import on_device
from ftcli.metrics.assessment import Assessment, Outputs
from ftcli.metrics.intervals import Scores, Tally
from ftcli.recipe.trainers import RETRIEVAL_METRICS, RerankLoss
from ftcli.trainers.embed import InfoNce, Search
from ftcli.trainers.rerank import listwise_losses, pointwise_losses

_DEPTH = 10


def ranking(scores: NDArray[np.floating], relevance: NDArray[np.floating]) -> NDArray[np.intp]:
    """Returns the indices of the best passages, the best first. In a tie the less relevant passage comes first."""
    least = np.partition(scores, -_DEPTH)[-_DEPTH] if len(scores) > _DEPTH else -np.inf
    contenders = np.flatnonzero(scores >= least)
    return contenders[np.lexsort((relevance[contenders], -scores[contenders]))][:_DEPTH]


def ranking_metrics(ranked: NDArray[np.intp], relevance: NDArray[np.floating]) -> dict[str, float]:
    """Returns one query's metrics. Recall is the share of its positives, and nDCG takes the relevance as the gain."""
    gains = relevance[ranked]
    positives = relevance[relevance > 0]
    discounts = 1 / np.log2(np.arange(_DEPTH) + 2)
    ideal = np.sort(positives)[::-1][:_DEPTH]
    hits = np.flatnonzero(gains)
    return {
        "ndcg_at_10": float(gains @ discounts[: len(gains)] / (ideal @ discounts[: len(ideal)])),
        "mrr_at_10": 1 / (int(hits[0]) + 1) if len(hits) else 0.0,
        "recall_at_1": float(gains[0] > 0) / len(positives),
        "recall_at_10": len(hits) / len(positives),
    }


def assess_reranker(loss: RerankLoss, rows: Sequence[Example], outputs: Outputs) -> Assessment:
    """Measures a reranker on the rows. A query with no positive passage counts only in the pointwise loss."""
    pairs = one_by_one(rows)
    scores = outputs(pairs)
    columns = [pair.sequences[0].columns for pair in pairs]
    by_query = defaultdict[int, dict[int, int]](dict)  # each passage's most relevant pair, by the ids of the two
    for index in sorted(range(len(pairs)), key=lambda index: columns[index]["relevance"] > 0):
        by_query[columns[index]["query_id"]][columns[index]["passage_id"]] = index

    items, answers, metrics = [], [], []
    for indices in sorted(sorted(of_query.values()) for of_query in by_query.values()):
        relevance = np.array([columns[index]["relevance"] for index in indices])
        if relevance.any():
            ranked = ranking(scores[indices], relevance)
            best = columns[indices[int(relevance.argmax())]]
            items.append({"source": pairs[indices[0]].source, "prompt": best["query"], "reference": best["passage"]})
            answers.append(columns[indices[ranked[0]]]["passage"])
            metrics.append(ranking_metrics(ranked, relevance))
    if not items:
        raise InputError("No evaluation query has a positive passage.\n  Evaluate on more rows, or on others.")

    if loss == RerankLoss.LISTWISE:
        losses = _loss_tally(listwise_losses(torch.from_numpy(scores), rows).tolist(), [1] * len(rows))
    else:
        sizes = [len(row.sequences) for row in rows]
        by_row = pointwise_losses(torch.from_numpy(scores), rows).split(sizes)
        losses = _loss_tally([float(of_row.sum()) for of_row in by_row], sizes)
    details = {"queries": len(items), "passages": len({of_pair["passage_id"] for of_pair in columns})}
    return Assessment(losses | Scores.of_rows(metrics, RETRIEVAL_METRICS), items, answers, details)


def assess_embedder(loss: InfoNce, corpus: Sequence[Example], rows: Sequence[Example], outputs: Outputs) -> Assessment:
    """Measures an embedding model on the rows. Its loss takes all of them, and the corpus, as one step."""
    search = Search(rows, corpus)
    vectors = on_device(outputs(search.texts), loss.device)
    queries = [row.sequences[0].columns for row in rows]
    first_rows = set({query["query_id"]: row for row, query in reversed(list(enumerate(queries)))}.values())
    shown = [search.texts[index].sequences[0].columns for index in search.passages]
    shown_passages = [columns.get("passage") or columns["query"] for columns in shown]
    shorter = [size for size in loss.matryoshka if size < vectors.shape[1]]

    items, answers, metrics, losses = [], [], [], []
    for part in search.parts():
        losses += loss.row_losses(search, vectors, part).tolist()
        cosines = {size: search.cosines(vectors[:, :size], part).cpu().numpy() for size in (None, *shorter)}
        for row in sorted(first_rows.intersection(part)):
            grades = search.relevance[queries[row]["query_id"]]
            relevance = np.zeros(len(search.passages))
            relevance[list(grades)] = list(grades.values())
            rankings = {}
            for size, table in cosines.items():
                table[row - part.start, list(search.itself(row) - grades.keys())] = -np.inf
                rankings[size] = ranking(table[row - part.start], relevance)
            of_sizes = {
                f"ndcg_at_10/{size}": ranking_metrics(rankings[size], relevance)["ndcg_at_10"] for size in shorter
            }
            metrics.append(ranking_metrics(rankings[None], relevance) | of_sizes)
            reference = shown_passages[int(relevance.argmax())]
            items.append({"source": rows[row].source, "prompt": queries[row]["query"], "reference": reference})
            answers.append(shown_passages[rankings[None][0]])
    scores = _loss_tally(losses, [1] * len(rows)) | Scores.of_rows(metrics, metrics[0])
    return Assessment(scores, items, answers, {"queries": len(items), "passages": len(search.passages)})


def _loss_tally(losses: Sequence[float], counts: Sequence[float]) -> Scores:
    return Scores(losses={"trainer": Tally([{"loss": value} for value in losses], counts)})
