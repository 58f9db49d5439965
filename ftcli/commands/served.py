"""Has a server answer the prompts that were built for a local model, so that its answers can be used alike."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ftcli.commands.export.prompt import fixed_prompt, obstacle_to_baking
from ftcli.commands.model_source import Model
from ftcli.data.encode.merging import Merger
from ftcli.data.encode.replies.call_syntax import as_arguments
from ftcli.data.encode.replies.reader import Reply
from ftcli.data.encode.tokens import MARK, UnfitError
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Call, Conversation, Message, Part, made_up_call_id
from ftcli.errors import InputError
from ftcli.generation.chat_client import Completion
from ftcli.metrics.questions import Response, reply_after
from ftcli.recipe.sampling import Sampling
from ftcli.serving.endpoint import Endpoint
from ftcli.serving.requests import Request

WAYS = ("completion", "prompt", "text")
_PROBED_ROWS = 8  # that are tried in turn, while the server refuses them, to find the way of asking


class ServedAnswer(NamedTuple):
    """A server's answer to one prompt."""

    completion: Completion
    response: Response | None  # None if the server refused


@dataclass
class ServedModel:
    """A server, in the place of a local model."""

    endpoint: Endpoint
    send: str  # auto, or one of WAYS
    model: Model  # whose recipe builds the prompts. Its weights are not loaded
    merger: Merger
    way: str | None = None  # one of WAYS, once the first prompts have been asked

    def __post_init__(self) -> None:
        source = self.model.stored
        if not (source.recipe.trainer.generates and source.has_chats):
            raise InputError(
                f"{source.name} does not answer prompts, so a server cannot answer for it.\n  Leave the server out."
            )
        if source.recipe.trainer.agent_options:
            raise InputError(
                "An agent's tools can be run only with a local model, and not with a server.\n  Leave the server out."
            )
        if self.send not in ("auto", *WAYS):
            raise InputError(f"--send: there is no {self.send}.\n  Write one of auto, {', '.join(WAYS)}.")

    @property
    def name(self) -> str:
        return f"{self.endpoint.model} at {self.endpoint.url}"

    def answer(
        self, prompts: Sequence[Example], chats: Sequence[Conversation], sampling: Sampling
    ) -> Iterator[ServedAnswer]:
        """Yields the server's answer to each prompt, in order. `chats` are what the prompts were made from."""
        template_args = self.model.recipe.preprocessing.chat_template_args
        requests = [Request.of(chat, template_args) for chat in chats]
        if not requests:
            return
        if self.way is None:
            pairs = zip(requests, prompts, strict=True)
            ways = (self._way_for(request, len(prompt.sequences[0]), sampling) for request, prompt in pairs)
            self.way = next(filter(None, islice(ways, _PROBED_ROWS)), "prompt")
        sent = [self._sent(request, self.way) for request in requests]
        completions = self.endpoint.ask_all(sent, sampling, self.way != "completion")
        for completion, prompt, chat in zip(completions, prompts, chats, strict=True):
            yield ServedAnswer(completion, None if completion.refusal else self._response(prompt, chat, completion))

    def _way_for(self, request: Request, length: int, sampling: Sampling) -> str | None:
        """Returns which of WAYS to ask in, or None if the server refuses this row without counting its tokens.

        With `auto`, that is the way in which the server counts `length` tokens, as the run does. If there is none, the
        server has another model, and gets whole prompts.
        """
        model = self.model
        if model.stored.is_served and not model.stored.borrows_recipe:  # there are no tokens to compare with
            if self.send == "text":
                raise InputError("--send text: there is no prompt template to leave out.\n  Leave the flag out.")
            return "prompt" if self.send == "auto" else self.send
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
        bare = fixed_prompt(self.model.stored).bare(request)
        if bare:
            return bare
        raise InputError("These rows are not in the run's prompt template.\n  Pass --send prompt.")

    def _response(self, prompt: Example, chat: Conversation, completion: Completion) -> Response:
        """Puts a server's text, reasoning and calls together as the local model would write them, so they compare."""
        merger = self.merger
        text = completion.content
        reply = merger.renderer.replies.read("", text)
        if completion.calls:
            text, reply = self._with_calls(prompt, chat, completion)
        if completion.reasoning:
            reply = reply._replace(reasoning=completion.reasoning)
            if not (completion.stopped or text):  # it was cut off while it reasoned
                reply = reply._replace(answer=None)
        ids = list(merger.tokens.encode(text.replace(MARK, "")))
        return Response(text, reply, ids, completion.stopped, served_tokens=completion.answer_tokens)

    def _with_calls(self, prompt: Example, chat: Conversation, completion: Completion) -> tuple[str, Reply]:
        """Returns the answer as the local chat template writes it; or in JSON, if the template cannot write it."""
        merger = self.merger
        parsed = [(name, as_arguments(arguments)) for name, arguments in completion.calls]
        calls = [(name, arguments) for name, arguments in parsed if arguments is not None]
        is_malformed = len(calls) < len(parsed)
        if not is_malformed:
            made = tuple(Call(made_up_call_id(number), *call) for number, call in enumerate(calls))
            answer = Message("assistant", (Part(completion.content),), 1.0, calls=made)
            with suppress(UnfitError):
                turn = merger.last_turn(chat, [*chat.messages, answer])
                text = merger.tokens.decode_after(turn.prompt[-1], list(turn.answer[:-1]))
                return text, reply_after(merger, prompt.sequences[0].ids.tolist(), text)
        call_text = "".join(json.dumps({"name": name, "arguments": arguments}) for name, arguments in completion.calls)
        text = completion.content + call_text
        return text, Reply("", completion.content, call_text, text, () if is_malformed else calls)
