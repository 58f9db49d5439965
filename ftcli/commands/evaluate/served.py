"""Has a server answer a run's questions, so that its answers can be scored as the run's own are."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from ftcli.commands.evaluate.eval_set import EvalSet
from ftcli.commands.export.prompt import fixed_prompt, obstacle_to_baking
from ftcli.commands.saved_run import SavedRun
from ftcli.data.encode.replies.call_syntax import as_arguments
from ftcli.data.encode.replies.reader import Reply
from ftcli.data.encode.tokens import MARK, UnfitError
from ftcli.data.formats.conversation import Call, Conversation, Message, Part, made_up_call_id
from ftcli.errors import InputError, RunError, listing
from ftcli.generation.chat_client import Completion
from ftcli.metrics.questions import Question, Response, reply_after
from ftcli.observer import Observer
from ftcli.recipe.evaluation import FAMILIES, Evaluation, Turns
from ftcli.recipe.sampling import Sampling
from ftcli.results import Served
from ftcli.serving.endpoint import Endpoint
from ftcli.serving.requests import Request

WAYS = ("completion", "prompt", "text")
_PROBED_ROWS = 8  # that are tried in turn, while the server refuses them, to find the way of asking


def options_for_a_server(stored: SavedRun, options: Evaluation, send: str, flags: Mapping[str, object]) -> Evaluation:
    """Returns the options without the choices and metrics that need a model's probabilities.

    It raises if a server cannot stand in for this run, or if any of `flags`, which do not go with --endpoint, is set.
    """
    for flag, value in flags.items():
        if value:
            raise InputError(f"--endpoint does not go with {flag}.\n  Leave one of them out.")
    if stored.scores or not stored.has_chats:
        raise InputError("--endpoint: this run was not trained to answer prompts.\n  Leave the flag out.")
    if stored.recipe.trainer.agent_options:
        raise InputError("--endpoint: this run's tools are run only beside its own model.\n  Leave the flag out.")
    if send not in ("auto", *WAYS):
        raise InputError(f"--send: there is no {send}.\n  Write one of auto, {', '.join(WAYS)}.")
    needs_probabilities = ("general_loss", "calibration", *FAMILIES["calibration"])
    metrics = [metric for metric in options.metrics if metric.type not in needs_probabilities]
    return options.model_copy(update={"metrics": metrics, "choices": None})


@dataclass(frozen=True)
class ServedModel:
    """A server, in the place of a run's base model."""

    endpoint: Endpoint
    send: str  # auto, or one of WAYS
    eval_set: EvalSet
    observer: Observer

    def answer(self, questions: Sequence[Question], sampling: Sampling) -> tuple[list[Response | None], Served]:
        """Returns the server's answer to each question, or None where it refused, and how it was asked.

        Nothing is kept if a request fails for good, since scores on the rest could mislead.
        """
        stored = self.eval_set.model.stored
        chats = self.eval_set.question_maker(Turns.AUTO).chats(self.eval_set.all_rows, questions)
        requests = [Request.of(chat, stored.recipe.preprocessing.chat_template_args) for chat in chats]
        lengths = [len(question.prompt.sequences[0]) for question in questions]
        ways = (self._way(request, length, sampling) for request, length in zip(requests, lengths, strict=True))
        way = next(filter(None, islice(ways, _PROBED_ROWS)), "prompt")
        sent = [self._sent(request, way) for request in requests]
        completions = []
        try:
            for completion in self.endpoint.ask_all(sent, sampling, way != "completion"):
                completions.append(completion)
                self.observer.progress(
                    f"Asking {self.endpoint.model}", len(completions), len(completions) / len(requests)
                )
        finally:
            self.observer.progress_done()
        self._report_refusals(questions, completions)
        cut = sum(not (completion.stopped or completion.refusal) for completion in completions)
        if cut:
            self.observer.warn(f"{cut:,} of the server's answers were cut off; raise --max-new-tokens for longer ones")
        same = sum(completion.prompt_tokens == length for completion, length in zip(completions, lengths, strict=True))
        facts: Served = {
            "url": self.endpoint.url,
            "model": self.endpoint.model,
            "sent": way,
            "same_prompt_length": same,
        }
        rows = zip(questions, chats, completions, strict=True)
        responses = [
            None if answer.refusal else self._response(question, chat, answer) for question, chat, answer in rows
        ]
        return responses, facts

    def _report_refusals(self, questions: Sequence[Question], completions: Sequence[Completion]) -> None:
        """Warns of the prompts that the server refused. If they are the majority, it raises."""
        pairs = zip(questions, completions, strict=True)
        refusals = [(question.prompt.source, answer.refusal) for question, answer in pairs if answer.refusal]
        if not refusals:
            return
        count = f"{self.endpoint.url} refused {len(refusals):,} of {len(completions):,} prompts"
        example = "For {}, {}".format(*refusals[0])
        if len(refusals) > len(completions) / 2:
            raise RunError(f"{count}. {example}.\n  Turn off its filter, or give other rows with --data.")
        sources = listing([source for source, _ in refusals], 3)
        self.observer.warn(f"{count}, which are left out for both models: {sources}. {example}")

    def _way(self, request: Request, length: int, sampling: Sampling) -> str | None:
        """Returns which of WAYS to ask in, or None if the server refuses this row without counting its tokens.

        With `auto`, that is the way in which the server counts `length` tokens, as the run does. If there is none, the
        server has another model, and gets whole prompts.
        """
        model = self.eval_set.model
        obstacles = {
            "completion": "this run has a chat template" if model.merger.renderer.template else None,
            "text": obstacle_to_baking(model.stored),
        }
        if self.send != "auto":
            obstacle = obstacles.get(self.send)
            if obstacle:
                raise InputError(f"--send {self.send}: {obstacle}.\n  Leave the flag out.")
            return self.send
        brief = sampling.model_copy(update={"max_new_tokens": 16})
        failure = None
        answered = []
        for way in WAYS:
            if obstacles.get(way):
                continue
            try:
                completion = self.endpoint.ask(self._sent(request, way), brief, way != "completion", is_first=True)
            except InputError as error:
                failure = error
                continue
            if completion.prompt_tokens == length:
                return way
            if completion.refusal and completion.prompt_tokens is None:
                return None
            answered.append(way)
        if failure and not answered:
            raise failure
        if "prompt" in answered:
            return "prompt"
        return answered[0]

    def _sent(self, request: Request, way: str) -> Request:
        """Returns the request as it is sent. As `text`, it lacks the prompt template, which the server has baked in."""
        if way != "text":
            return request
        bare = fixed_prompt(self.eval_set.model.stored).bare(request)
        if bare:
            return bare
        raise InputError("These rows are not in the run's prompt template.\n  Pass --send prompt.")

    def _response(self, question: Question, chat: Conversation, completion: Completion) -> Response:
        """Puts a server's text, reasoning and calls together as the run's model would write them, so they compare."""
        merger = self.eval_set.models.merger
        text = completion.content
        reply = merger.renderer.replies.read("", text)
        if completion.calls:
            text, reply = self._with_calls(question, chat, completion)
        if completion.reasoning:
            reply = reply._replace(reasoning=completion.reasoning)
            if not (completion.stopped or text):  # it was cut off while it reasoned
                reply = reply._replace(answer=None)
        return Response(text, reply, list(merger.tokens.encode(text.replace(MARK, ""))), completion.stopped)

    def _with_calls(self, question: Question, chat: Conversation, completion: Completion) -> tuple[str, Reply]:
        """Returns the answer as the run's chat template writes it; or in JSON, if the template cannot write it."""
        merger = self.eval_set.models.merger
        parsed = [(name, as_arguments(arguments)) for name, arguments in completion.calls]
        calls = [(name, arguments) for name, arguments in parsed if arguments is not None]
        is_malformed = len(calls) < len(parsed)
        if not is_malformed:
            made = tuple(Call(made_up_call_id(number), *call) for number, call in enumerate(calls))
            answer = Message("assistant", (Part(completion.content),), 1.0, calls=made)
            with suppress(UnfitError):
                turn = merger.last_turn(chat, [*chat.messages, answer])
                text = merger.tokens.decode_after(turn.prompt[-1], list(turn.answer[:-1]))
                return text, reply_after(merger, question.prompt.sequences[0].ids.tolist(), text)
        call_text = "".join(json.dumps({"name": name, "arguments": arguments}) for name, arguments in completion.calls)
        text = completion.content + call_text
        return text, Reply("", completion.content, call_text, text, () if is_malformed else calls)
