"""How near an answer's text is to the right ones: exact match, ROUGE-L, chrF and BLEU, each from 0 to 1.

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
    return str(_UNSPACED_LETTER.sub(r" \g<0> ", text))


class _Words:
    """rouge-score's own tokenizer drops all but a to z and digits, so Russian or Chinese would always score 0."""

    def tokenize(self, text: str) -> list[str]:
        return list(_WORD.findall(_spaced(text.lower())))


@cache
def _scorers() -> tuple[Any, Any]:
    """For ROUGE-L and chrF. Their libraries are slow to import, and training without these metrics needs neither."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import CHRF

    return RougeScorer(["rougeL"], tokenizer=_Words()), CHRF()


def text_metrics(generated: str | None, rights: Sequence[str]) -> dict[str, float]:
    """Each against the right answer that suits it best. `generated` is None if it ended while it was reasoning."""
    if generated is None:
        return {"exact_match": 0.0, "rouge_l": 0.0, "chrf": 0.0}
    if generated in rights:  # even with no word in it
        return {"exact_match": 1.0, "rouge_l": 1.0, "chrf": 1.0}
    rouge_scorer, chrf_scorer = _scorers()
    rouge = rouge_scorer.score_multi(rights, generated)["rougeL"].fmeasure
    chrf = chrf_scorer.sentence_score(generated, rights).score
    return {"exact_match": 0.0, "rouge_l": float(rouge), "chrf": chrf / 100}


def text_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """Those that are means over the questions."""
    rows = [
        text_metrics(response.output, [right.output for right in question.rights]) if question.rights else {}
        for question, response in zip(questions, responses, strict=True)
    ]
    return Scores.of_rows(rows, FAMILIES["text"])


def bleu_scores(questions: Sequence[Question], responses: Sequence[Response]) -> Scores:
    """sacrebleu's corpus BLEU, from each answer's counts of matching words."""
    from sacrebleu.metrics import BLEU

    text = "".join(right.output for question in questions for right in question.rights)
    is_mostly_cjk = len(_CJK.findall(text)) > len(text) / 2
    counter = BLEU(tokenize="zh" if is_mostly_cjk else "13a", effective_order=True)

    def counts(question: Question, response: Response) -> dict[str, float]:
        if not question.rights:
            return {}
        found = counter.sentence_score(_spaced(response.output or ""), [_spaced(one.output) for one in question.rights])
        runs = {f"{kind} {n}": getattr(found, kind)[n] for kind in ("counts", "totals") for n in _ORDERS}
        return runs | {"length": found.sys_len, "right length": found.ref_len}

    rows = list(map(counts, questions, responses))
    scored = sum(map(bool, rows))

    def report(means: dict[str, float]) -> dict[str, float]:
        sums = {name: round(mean * scored) for name, mean in means.items()}
        matched, made = ([sums[f"{kind} {n}"] for n in _ORDERS] for kind in ("counts", "totals"))
        # Without effective_order, answers that all have under four words would score 0 even when they are right.
        bleu = BLEU.compute_bleu(matched, made, sums["length"], sums["right length"], "exp", effective_order=True)
        return {"bleu": min(bleu.score / 100, 1.0)}

    return Scores(over_questions={"bleu": Tally(rows, list(map(bool, rows)), report)})
