"""Has servers answer an evaluation's questions, and leaves out for every model those that a server refuses."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from ftcli.commands.evaluate.measuring import Measurer
from ftcli.commands.served import ServedAnswer, ServedModel
from ftcli.errors import InputError, RunError, listing
from ftcli.metrics.questions import Question, Response
from ftcli.observer import Observer
from ftcli.recipe.evaluation import FAMILIES, Evaluation, Turns
from ftcli.recipe.sampling import Sampling
from ftcli.results import Served, TokensUsed


class ServerAnswers(NamedTuple):
    """What one server answered, and how it was asked."""

    name: str
    responses: list[Response]
    facts: Served
    tokens: TokensUsed


def options_for_servers(options: Evaluation) -> Evaluation:
    """Returns the options without the choices and metrics that need a model's probabilities."""
    needs_probabilities = ("general_loss", "calibration", *FAMILIES["calibration"])
    metrics = [metric for metric in options.metrics if metric.type not in needs_probabilities]
    return options.model_copy(update={"metrics": metrics, "choices": None})


def ask_servers(
    servers: Sequence[ServedModel], measurers: Sequence[Measurer], sampling: Sampling, observer: Observer
) -> tuple[list[ServerAnswers], list[str]]:
    """Returns each server's answers, and the sources of the questions that any refused. The measurers lose those."""
    if not servers:
        return [], []
    questions = measurers[0].task.questions
    if not questions:
        raise InputError("These rows have no prompts for a server to answer.\n  Give others with --data.")
    by_server = [_ask(server, measurers[0], sampling, observer) for server in servers]
    is_kept = [all(answer.response for answer in answers) for answers in zip(*by_server, strict=True)]
    for measurer in measurers:
        measurer.task = replace(measurer.task, questions=list(compress(measurer.task.questions, is_kept)))
    results = []
    for server, answers in zip(servers, by_server, strict=True):
        responses = [answer.response for answer in compress(answers, is_kept) if answer.response]
        results.append(ServerAnswers(server.name, responses, _facts(server, questions, answers), _tokens(answers)))
    return results, [question.prompt.source for question, kept in zip(questions, is_kept, strict=True) if not kept]


def _ask(server: ServedModel, measurer: Measurer, sampling: Sampling, observer: Observer) -> list[ServedAnswer]:
    """Returns the server's answer to each question. It raises if a request fails, since the rest could mislead."""
    eval_set, questions = measurer.eval_set, measurer.task.questions
    chats = eval_set.question_maker(Turns.AUTO).chats(eval_set.all_rows, questions)
    answers = []
    try:
        for answer in server.answer([question.prompt for question in questions], chats, sampling):
            answers.append(answer)
            observer.progress(f"Asking {server.endpoint.model}", len(answers), len(answers) / len(questions))
    finally:
        observer.progress_done()
    _report_refusals(server, questions, answers, observer)
    cut = sum(not answer.response.stopped for answer in answers if answer.response)
    if cut:
        observer.warn(f"{cut:,} of the server's answers were cut off. `ftcli evaluate --max-new-tokens` allows more")
    return answers


def _report_refusals(
    server: ServedModel, questions: Sequence[Question], answers: Sequence[ServedAnswer], observer: Observer
) -> None:
    """Warns of the prompts that the server refused. If they are the majority, it raises."""
    pairs = zip(questions, answers, strict=True)
    refusals = [
        (question.prompt.source, answer.completion.refusal) for question, answer in pairs if not answer.response
    ]
    if not refusals:
        return
    count = f"{server.endpoint.url} refused {len(refusals):,} of {len(answers):,} prompts"
    example = "For {}, {}".format(*refusals[0])
    if len(refusals) > len(answers) / 2:
        raise RunError(
            f"{count}. {example}.\n  Check the server's content filter and context length, or give other rows with "
            "--data."
        )
    sources = listing([source for source, _ in refusals], 3)
    observer.warn(f"{count}, which are left out for every model: {sources}. {example}")


def _facts(server: ServedModel, questions: Sequence[Question], answers: Sequence[ServedAnswer]) -> Served:
    pairs = zip(questions, answers, strict=True)
    same = sum(answer.completion.prompt_tokens == len(question.prompt.sequences[0]) for question, answer in pairs)
    endpoint = server.endpoint
    return {"url": endpoint.url, "model": endpoint.model, "sent": str(server.way), "same_prompt_length": same}


def _tokens(answers: Sequence[ServedAnswer]) -> TokensUsed:
    return {
        "prompt": sum(answer.completion.prompt_tokens or 0 for answer in answers),
        "answer": sum(answer.completion.answer_tokens or 0 for answer in answers),
    }
