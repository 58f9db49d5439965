"""How like the right answer a generated one is, from 0 to 1."""

import unicodedata
from itertools import groupby

from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import CHRF


class _Words:
    """rouge-score's own tokenizer drops all but a to z and digits, so Russian or Chinese would always score 0."""

    def tokenize(self, text: str) -> list[str]:
        spaced = "".join(f" {c} " if unicodedata.east_asian_width(c) == "W" else c for c in text.lower())
        runs = groupby(spaced, lambda character: unicodedata.category(character)[0] in "LMN")
        return ["".join(run) for is_word, run in runs if is_word]


_ROUGE = RougeScorer(["rougeL"], tokenizer=_Words())
_CHRF = CHRF()


def text_metrics(generated: str | None, right: str) -> dict[str, float]:
    """Space at the ends is not compared. `generated` is None if the sample ended while it was reasoning."""
    if generated is None:
        return {"exact_match": 0.0, "rouge_l": 0.0, "chrf": 0.0}
    generated = generated.strip()
    right = right.strip()
    if generated == right:  # even with no word in it
        return {"exact_match": 1.0, "rouge_l": 1.0, "chrf": 1.0}
    rouge = _ROUGE.score(right, generated)["rougeL"].fmeasure
    chrf = _CHRF.sentence_score(generated, [right]).score
    return {"exact_match": 0.0, "rouge_l": float(rouge), "chrf": chrf / 100}
