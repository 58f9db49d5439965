"""Scores how near an answer's text is to the references: exact match, ROUGE-L, chrF and BLEU, each from 0 to 1.

ROUGE-L and BLEU count words. In a script that is written without spaces, each letter with its marks counts as a word.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import regex

from ftcli.metrics.intervals import Scores, Tally
from ftcli.metrics.questions import Question, Response
from ftcli.recipe.evaluation import FAMILIES

_ORDERS = range(4)  # BLEU counts runs of one to four words
# Unicode's line-breaking classes name these scripts: Han and kana (ID, CJ); Thai, Lao, Khmer, Myanmar and the Tai
# scripts (SA); Javanese, Balinese, Batak and their relatives (AK, AS). Tibetan parts its syllables with a dot.
_UNSPACED = r"[\p{lb=ID}\p{lb=CJ}\p{lb=SA}\p{lb=AK}\p{lb=AS}\p{Tibetan}\p{Buginese}]"
_UNSPACED_LETTER = regex.compile(rf"(?={_UNSPACED})\P{{M}}\p{{M}}*")
_WORD = regex.compile(r"\p{Hangul}|[[\p{L}\p{M}\p{N}]--\p{Hangul}]+", regex.VERSION1)  # Korean goes by syllables
_CJK = regex.compile(r"\p{East_Asian_Width=W}")


def _spaced(text: str) -> str:
    """Puts spaces around each letter of a script that is written without them."""
    return str(_UNSPACED_LETTER.sub(r" \g<0> ", text))


class _Words:
    """Splits a text in any script into words.

    rouge-score's own tokenizer drops all but a to z and digits, so Russian or Chinese would always score 0.
    """

    def tokenize(self, text: str) -> list[str]:
        return list(_WORD.findall(_spaced(text.lower())))


@cache
def _scorers() -> tuple[Any, Any]:
    """Returns the scorers of ROUGE-L and chrF. They are imported only here, because that is slow."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import CHRF

    return RougeScorer(["rougeL"], tokenizer=_Words()), CHRF()


def text_metrics(generated: str | None, references: Sequence[str]) -> dict[str, float]:
    """Returns an answer's exact match, ROUGE-L and chrF, each against the reference that suits it best.

    `generated` is None if the answer ended while it was reasoning, and then scores 0.
    """
    if generated is None:
        return {"exact_match": 0.0, "rouge_l": 0.0, "chrf": 0.0}
    if generated in references:  # even with no word in it
        return {"exact_match": 1.0, "rouge_l": 1.0, "chrf": 1.0}
    rouge_scorer, chrf_scorer = _scorers()
    rouge = rouge_scorer.score_multi(references, generated)["rougeL"].fmeasure
    chrf = chrf_scorer.sentence_score(generated, references).score
    return {"exact_match": 0.0, "rouge_l": float(rouge), "chrf": chrf / 100}


def text_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """Scores exact match, ROUGE-L and chrF for each question that has a reference."""
    rows = []
    for question, response in zip(questions, responses, strict=True):
        references = [reference.output for reference in question.references]
        if references:
            rows.append(text_metrics(response.output, references))
        else:
            rows.append({})
    return Scores.of_rows(rows, FAMILIES["text"])


def bleu_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """Scores sacrebleu's corpus BLEU, from each answer's counts of matching words, which can be resampled."""
    from sacrebleu.metrics import BLEU

    text = "".join(reference.output for question in questions for reference in question.references)
    is_mostly_cjk = len(_CJK.findall(text)) > len(text) / 2
    counter = BLEU(tokenize="zh" if is_mostly_cjk else "13a", effective_order=True)

    def counts(question: Question, response: Response) -> dict[str, float]:
        if not question.references:
            return {}
        references = [_spaced(reference.output) for reference in question.references]
        found = counter.sentence_score(_spaced(response.output or ""), references)
        runs = {f"{kind} {n}": getattr(found, kind)[n] for kind in ("counts", "totals") for n in _ORDERS}
        return runs | {"length": found.sys_len, "right length": found.ref_len}

    rows = list(map(counts, questions, responses))
    scored = sum(map(bool, rows))

    def report(means: dict[str, float]) -> dict[str, float]:
        sums = {name: round(mean * scored) for name, mean in means.items()}
        matched = [sums[f"counts {n}"] for n in _ORDERS]
        made = [sums[f"totals {n}"] for n in _ORDERS]
        # Without effective_order, answers that all have under four words would score 0 even when they are right.
        bleu = BLEU.compute_bleu(matched, made, sums["length"], sums["right length"], "exp", effective_order=True)
        return {"bleu": min(bleu.score / 100, 1.0)}

    return Scores(over_questions={"bleu": Tally(rows, list(map(bool, rows)), report)})
