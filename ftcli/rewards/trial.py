"""Tries each reward in the dry run, with the rows' right answers in place of samples."""

from collections.abc import Callable

import numpy as np

from ftcli.data.cache.splits import Split
from ftcli.data.encode.replies.reader import ReplyReader
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example
from ftcli.errors import InputError
from ftcli.recipe.rewards import WrittenReward
from ftcli.rewards.pool import RewardInput, RewardPool
from ftcli.rewards.transcript import Transcript

_ROWS = 32
NEED_ANSWERS = ("math", "exact_match")
Tried = Callable[[int, str], Transcript | None]  # from a row and its answer, an agent's rollout that gave it at once


def trial_answer(prompt: Example) -> str:
    """Returns the text that stands for a sample of this prompt."""
    assert prompt.record is not None
    return str(prompt.record.answer or "I do not know.")


def no_transcript(row: int, answer: str) -> None:
    """Returns None. It stands in for an agent's transcript where the trainer has no agent."""


def _entries(
    train: Split, tokens: Tokens, replies: ReplyReader, transcript: Tried = no_transcript
) -> list[RewardInput]:
    """Returns rows from all over the split as reward inputs, each with its right answer as the sample."""
    entries = []
    for row in np.linspace(0, len(train) - 1, min(_ROWS, len(train))).astype(int).tolist():
        text = trial_answer(train[row])
        reply = replies.read("", text)
        entries.append(RewardInput.of(train[row], text, list(tokens.encode(text)), reply, transcript(row, text)))
    return entries


def require_answers(rewards: list[WrittenReward], split: Split, tokens: Tokens) -> None:
    """Raises if a reward compares with the right answer, and the rows have none."""
    needy = [reward.type for reward in rewards if reward.type in NEED_ANSWERS]
    if needy and not any(entry.answer for entry in _entries(split, tokens, ReplyReader())):
        cause = f"trainer.rewards: {needy[0]} needs each row's right answer, and the {split.name} rows have none."
        raise InputError(f'{cause}\n  Name its column, as in data.completion: "{{solution}}".')


def try_rewards(
    pool: RewardPool, train: Split, tokens: Tokens, transcript: Tried
) -> tuple[dict[str, float | None], list[str]]:
    """Scores some rows' right answers. Returns each reward's mean, and warnings of rewards that seem not to work."""
    entries = _entries(train, tokens, pool.replies, transcript)
    pool.load()
    values = pool.score(entries, 0, InputError).values
    means: dict[str, float | None] = dict.fromkeys(values)
    warnings = []
    for name, scores in values.items():
        given = [score for score in scores if score is not None]
        if given:
            means[name] = float(np.mean(given))
        missed = [entry.source for entry, score in zip(entries, scores, strict=True) if score != 1]
        if pool.rewards[name]["type"] in NEED_ANSWERS and missed:
            warnings.append(
                f"The reward {name} does not give full marks to the reference answers of {len(missed)} of "
                f"{len(entries)} rows ({missed[0]})"
            )
        elif not given:
            warnings.append(f"The reward {name} gave None for all {len(entries)} rows that it was tried on")
    return means, warnings
