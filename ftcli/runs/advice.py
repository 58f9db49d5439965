"""Says what a finished run's measurements show, for its summary and its report."""

from collections.abc import Iterator
from statistics import fmean, variance

from ftcli.errors import listing
from ftcli.recipe.data import Task
from ftcli.recipe.evaluation import LOWER_IS_BETTER
from ftcli.runs.history import History
from ftcli.runs.state import RunState

_MARGIN = 0.02  # a metric that changes by a smaller share of itself has not changed
_STEPS_TO_COMPARE = 10  # at least, in each quarter of the run
_TASK_SCORES = {"accuracy", "macro_f1", "exact_match", "ndcg_at_10"}
_LARGE_DRIFT = 0.25  # a judgement: docs/results/measurements.md has clear forgetting at 1, and almost none at 0.07
_ROWS_NAMED = 5


def advice_on(state: RunState, history: History) -> list[str]:
    """Returns a sentence or two for each finding. A run that has not finished has none."""
    if state.status != "finished":
        return []
    course = _evaluated_course(history, state.model_step) or _training_course(state, history)
    drift = _drift(state, history.options.max_drift)
    return [*_chosen_rate(state), *filter(None, [course]), *drift, *_suspect_rows(state)]


def _chosen_rate(state: RunState) -> Iterator[str]:
    """Says which rate `optimizer.learning_rate: auto` chose, and what that cost."""
    race = state.rate_race
    if state.identity.recipe.optimizer.learning_rate != "auto":
        return
    if not race or not race.rounds:
        yield f"The learning rate was {state.learning_rate:g}. This run raced no rates, although its recipe says auto."
        return
    rates = sorted(contender.rate for contender in race.contenders)
    text = f"The learning rate {race.winner:g} won a race of {len(rates)} rates from {rates[0]:g} to {rates[-1]:g}"
    text += f", which took {race.extra_steps:,} more steps. Set optimizer.learning_rate to it to skip the race."
    if race.winner in (rates[0], rates[-1]):
        text += f" A {'lower' if race.winner == rates[0] else 'higher'} rate, which was not tried, may do better."
    yield text


def _evaluated_course(history: History, model_step: int | None) -> str | None:
    """Says whether the evaluations show overfitting, harm, or a run that was still improving."""
    options = history.options
    evaluations = history.evaluations
    metric = options.keep_best or ("reward" if options.task == Task.REWARDED else "loss")
    values = {step: metrics[metric] for step, metrics in evaluations.items() if metric in metrics}
    if len(values) < 2:
        return None
    sign = -1 if metric in LOWER_IS_BETTER else 1

    def beats(step: int, other: int) -> bool:
        return sign * (values[step] - values[other]) > _MARGIN * abs(values[other])

    *_, before_last, last = values
    best = max(values, key=lambda step: sign * values[step])
    if beats(best, last):
        # A model's loss can rise while its answers go on improving, because it grows surer of its few mistakes.
        scores = _TASK_SCORES & evaluations[best].keys() & evaluations[last].keys()
        if metric == "loss" and any(evaluations[last][name] > evaluations[best][name] for name in scores):
            return None
        change = f"evaluation {metric} went from {values[best]:.4g} to {values[last]:.4g}"
        if best == 0:
            return f"Training made the model worse: {change}. Lower optimizer.learning_rate, or check the data."
        fix = "" if model_step == best else f" Train for less, or set trainer.keep_best to {metric}."
        return f"It overfitted from step {best:,}: after that, {change}.{fix}"
    if before_last and best == last and beats(last, before_last):
        change = f"evaluation {metric} went from {values[before_last]:.4g} to {values[last]:.4g}"
        return f"It was still improving: after step {before_last:,}, {change}. A longer run may do better."
    return None


def _training_course(state: RunState, history: History) -> str | None:
    """Says whether the training loss was still falling. That is a fair test only on rows that are seen once."""
    recipe = state.identity.recipe
    options = recipe.trainer
    quarter = len(history.steps) // 4
    is_first_pass = (len(history.steps) - 1) * options.batch_size < state.train_facts.get("used", 0)
    is_fair = is_first_pass and recipe.data.shuffle and all(s.weight <= 1 for _, s in recipe.data.sources("train"))
    if len(history.evaluations) > 2 or options.samples_per_prompt or not is_fair or quarter < _STEPS_TO_COMPARE:
        return None
    losses = [line["loss"] - line.get("drift_weight", 0) * line.get("drift_loss", 0) for line in history.steps]
    earlier, later = losses[-2 * quarter : -quarter], losses[-quarter:]
    standard_error = ((variance(earlier) + variance(later)) / quarter) ** 0.5
    if fmean(earlier) - fmean(later) <= max(2 * standard_error, _MARGIN * abs(fmean(earlier))):
        return None
    change = f"its loss on new rows fell from {fmean(earlier):.3g} to {fmean(later):.3g} in the last quarter"
    return f"It was still improving: {change}. More data or another epoch may do better."


def drift_in_words(drift: float) -> str:
    """Returns the sentence that states a model's drift."""
    return f"On general prompts, its drift (KL divergence) from the base model is {drift:.3f} nats a token."


def _drift(state: RunState, limit: float | None) -> Iterator[str]:
    if state.drift is None:
        return
    verdict = ""
    if limit and state.drift > limit:
        verdict = f" That is over trainer.max_drift, {limit:g}. Train for longer, or lower optimizer.learning_rate."
    elif not limit and state.drift > _LARGE_DRIFT:
        verdict = " If it must keep its general abilities, set trainer.max_drift, such as 0.1."
    yield drift_in_words(state.drift) + verdict


def _suspect_rows(state: RunState) -> Iterator[str]:
    sources = [row["source"] for row in state.suspect_rows]
    if sources:
        where = " The report lists them all." if len(sources) > _ROWS_NAMED else ""
        yield f"These rows had the highest loss, and may be mislabelled: {listing(sources, _ROWS_NAMED)}.{where}"
