"""Implements the harness's model interface on our scorer and generator.

Text becomes tokens as in the harness's transformers back end: the same BOS, the same split between a context and its
continuation, and the same cut from the left. Requests are sorted, so that the prefix tree computes the shots that items
share, and an item's question under all its choices, only once.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from ftcli.commands.benchmarks.answering import Answerer, answer_settings
from ftcli.commands.model_source import Model
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.rendering import Chat, end_of_text
from ftcli.data.encode.tokens import Ids, UnfitError
from ftcli.data.example import Example, TokenSequence
from ftcli.errors import InputError, RunError
from ftcli.forward.head.chunks import Readout
from ftcli.metrics.task import in_parts, rows_at_once
from ftcli.observer import Observer

Tokenised = tuple[Any, Sequence[int], Sequence[int]]  # a request's texts, and its context's and continuation's tokens


class _WithLikeliest(Readout):
    """Reads each target's log-probability and whether it is the likeliest token, as one score of [targets, 2]."""

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, is_likeliest = super().read(logits, ids)
        return torch.stack([log_probs, is_likeliest.float()], 1), is_likeliest


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Answers the harness's requests with one model. The harness fixes the names of the public methods."""

    def __init__(self, model: Model, name: str, observer: Observer) -> None:
        """Loads the model's weights. `name` is what the progress and the warnings call it."""
        super().__init__()
        self._model = model
        self._name = name
        self._observer = observer
        self._tokens = model.merger.tokens
        self._max_length: int = resolve_max_length(model.base.config, model.base.tokenizer)
        self._first_text = self._tokens.decode([self.prefix_token_id])
        self._has_dropped_system = False
        self._runner = model.load(observer)
        self._runner.packer = replace(self._runner.packer, skips_last=True)

    @property
    def eot_token_id(self) -> int:
        return end_of_text(self._tokens)

    @property
    def prefix_token_id(self) -> int:
        """Returns the token that stands for an empty context."""
        bos: int | None = self._model.base.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self._name

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> Ids:
        """Returns a text's tokens. By default they get the tokenizer's BOS, unless the text begins with that."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._first_text)
        ids = self._tokens.encode(string)
        return self._tokens.leading_ids + ids if add_special_tokens else ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Renders a prompt as training would. Without the generation prompt, the last message is left open."""
        renderer = self._model.merger.renderer
        assert isinstance(renderer, ChatRenderer)
        if chat_history[0]["role"] == "system" and not renderer.chat.keeps_system:
            chat_history = chat_history[1:]
            if not self._has_dropped_system:
                cause = f"The chat template of {self._name} takes no system message"
                self._observer.warn(f"{cause}, so a task's description is left out")
            self._has_dropped_system = True
        chat = renderer.chat.probe(*chat_history)
        if not add_generation_prompt:
            chat = Chat(chat.messages, chat.tools, {"continue_final_message": True})
        try:
            text = renderer.chat.render(chat, opened=add_generation_prompt)
            if not (add_generation_prompt or text.rstrip().endswith(chat_history[-1]["content"].strip())):
                raise UnfitError("the chat template cannot leave an answer open")
        except UnfitError as error:
            cause = f"--chat-template: {self._name} cannot be given a task's prompt: {error.args[0]}."
            raise InputError(f"{cause}\n  Leave the flag out.") from error
        return text

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy decoding would write it."""
        return list(super().loglikelihood(requests, disable_tqdm=True))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Returns each text's log-probability. A text that is longer than the context is scored in windows."""
        by_text = []
        for request in requests:
            ids = list(self.tok_encode(request.args[0]))
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self._max_length, context_len=1)
            by_text.append([(request.args, *make_disjoint_window(window)) for window in windows])
        scores = iter(self._loglikelihood_tokens([window for windows in by_text for window in windows]))
        return [sum(log_prob for log_prob, _ in islice(scores, len(windows))) for windows in by_text]

    def _loglikelihood_tokens(self, requests: list[Tokenised], **_: Any) -> list[tuple[float, bool]]:
        too_long = sum(len(context) + len(rest) > self._max_length + 1 for _, context, rest in requests)
        self._warn_of_cuts(too_long, len(requests))
        # A part has whole questions, and neighbours in this order begin alike.
        contexts = [np.array(context, np.int32).tobytes() for _, context, _ in requests]
        ordered = sorted(range(len(requests)), key=contexts.__getitem__)
        questions = [list(numbers) for _, numbers in groupby(ordered, key=contexts.__getitem__)]
        scores: dict[int, tuple[float, bool]] = {}
        for part in in_parts(len(questions), f"Scoring with {self._name}", self._observer, rows_at_once(self._runner)):
            numbers = [number for question in part for number in questions[question]]
            examples = [self._example(*requests[number]) for number in numbers]
            for number, targets in zip(numbers, self._runner.log_probs(examples, _WithLikeliest()), strict=True):
                log_probs, are_likeliest = targets.T
                scores[number] = float(log_probs.sum(dtype=np.float64)), bool(are_likeliest.all())
                if np.isnan(scores[number][0]):
                    raise RunError(f"The output of {self._name} is not a number.\n  Use bf16 or fp32.")
        return [scores[number] for number in range(len(requests))]

    def _example(self, texts: Sequence[str], context: Sequence[int], continuation: Sequence[int]) -> Example:
        """Returns the sequence in which the continuation is scored. Its last token needs no place in the context."""
        source = f"the request that ends with {''.join(texts)[-60:]!r}"
        if not context or not continuation:
            fix = "Check the task's doc_to_text, its choices and its target_delimiter."
            raise InputError(f"--benchmark: {source} has no token to score, or none before it.\n  {fix}")
        if len(continuation) > self._max_length:
            cause = f"--benchmark: the answer of {source} is longer than the context of {self._name}."
            raise InputError(f"{cause}\n  Score whole texts with output_type: loglikelihood_rolling.")
        ids = np.concatenate([context, continuation]).astype(np.int32)[-self._max_length - 1 :]
        weights = np.zeros(len(ids), np.float32)
        weights[-len(continuation) :] = 1
        return Example(source, (TokenSequence(ids, weights),))

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Returns each prompt's answer, up to the first of its stop strings."""
        answerer = Answerer(self._model, self._runner, self._name, self._observer)
        too_long = 0
        for request in requests:
            text, options = request.args
            settings = answer_settings(request.task_name, options)
            room = self._max_length - settings.sampling.max_new_tokens
            if room < 1:
                cause = f"--benchmark: the answers of {request.task_name} would fill the context of {self._name}."
                raise InputError(f"{cause}\n  Set its max_gen_toks below {self._max_length:,}.")
            ids = np.array(self.tok_encode(text) or [self.prefix_token_id], np.int32)
            too_long += len(ids) > room
            answerer.add(request.task_name, ids[-room:], settings)
        self._warn_of_cuts(too_long, len(requests))
        return answerer.answers()

    def _warn_of_cuts(self, too_long: int, total: int) -> None:
        if too_long:
            context = f"the {self._max_length:,} tokens of {self._name}"
            self._observer.warn(f"{too_long:,} of {total:,} requests do not fit in {context}, and lose their start")
