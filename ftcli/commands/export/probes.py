"""Builds the chats that an export is tried on: a few of the run's rows if their file is here, and two made up."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from ftcli.commands.export.prompt import fixed_prompt, fixed_system, obstacle_to_baking
from ftcli.commands.model_source import Model
from ftcli.data.encode.merging import has_prompt
from ftcli.data.encode.replies.reader import END_THINK, THINK
from ftcli.data.encode.tokens import UnfitError, led_by
from ftcli.data.formats.conversation import Conversation, Document, HeadRow, Message, Part, Preference, PromptRow, Row
from ftcli.data.formats.images import UNFILLED
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import kept_records
from ftcli.data.sources.reading import find
from ftcli.errors import FtcliError
from ftcli.model.positions import context_length
from ftcli.serving.baking import FixedPrompt
from ftcli.serving.requests import Request

_ROWS = 8
_LOOKED_AT = 2000  # records, over which those rows are spread
_MAX_TOKENS = 4096  # in the rows together, padding included
_ANSWER_TOKENS = 24
_ADDED_TOKENS = 16
_LARGE_IMAGE = (1600, 1200)
_QUESTIONS = ("My ferry leaves at 9:40 from the café pier. Can I change my ticket?", "And what does it cost?")
_ANSWER = "Yes, at the harbour office, until ten minutes before it sails."


class Probe(NamedTuple):
    """A probe is a prompt to try an export on, both as a client sends it and as training tokenised it."""

    source: str
    request: Request
    prompt: list[int]
    answer: list[int]  # the start of the right answer
    is_real: bool  # it is a row of the run's data, and not made up


def build_probes(model: Model) -> list[Probe]:
    """Returns a few real and made-up probes, each with all that a client sends to the unbaked chat template."""
    real = [probe for probe in _probes(model, real_rows(model), is_real=True) if len(probe.prompt) <= _MAX_TOKENS // 2]
    # They are run as a padded batch, so take as many as fit at the length of the longest so far.
    longest = accumulate((len(probe.prompt) + len(probe.answer) for probe in real), max)
    fitting = sum(count * length <= _MAX_TOKENS for count, length in enumerate(longest, 1))
    return [*real[:fitting], *_probes(model, _made_up_rows(model), is_real=False)]


def as_sent(probes: Sequence[Probe], supplied: FixedPrompt) -> list[Probe]:
    """Returns the probes that an export can be sent, without the parts that it has `supplied` itself."""
    sent = []
    for probe in probes:
        request = supplied.bare(probe.request)
        if request:
            sent.append(probe._replace(request=request))
    return sent


def spells_special_token(model: Model, probe: Probe) -> bool:
    """Returns whether training kept a special token's spelling in this probe as text, which no server does."""
    is_escaped = model.recipe.preprocessing.special_tokens != "parse"
    return is_escaped and bool(model.merger.tokens.reserved.search(json.dumps(probe.request, ensure_ascii=False)))


def row_arguments(model: Model, probes: Sequence[Probe]) -> set[str]:
    """Returns the template's arguments that rows set otherwise than the recipe."""
    usual = model.recipe.preprocessing.chat_template_args.items()
    return {
        name for probe in probes for name, value in probe.request.template_args.items() if (name, value) not in usual
    }


def reasoning_tags(model: Model, probes: Sequence[Probe]) -> tuple[str, str] | None:
    """Returns the text that opens the model's reasoning and the text that closes it, if the model may reason."""
    replies = model.merger.renderer.replies
    has_tags = replies.reasoning_opener and replies.reasoning_closer
    opener, closer = THINK, END_THINK
    if has_tags:
        opener, closer = replies.reasoning_opener, replies.reasoning_closer
    for probe in probes:
        prompt = model.merger.tokens.decode(probe.prompt)
        is_ruled_out = prompt.rstrip().endswith(closer)
        if not is_ruled_out and (has_tags or opener in prompt + model.merger.tokens.decode(probe.answer)):
            return opener, closer
    return None


def image_probe(model: Model) -> Probe:
    """Returns a made-up chat with an image that is larger than most limits.

    Its prompt has the model's placeholder token for the image, in place of ftcli's negative ids.
    """
    from ftcli.data.images.pixels import made_up_file

    assert model.merger.images is not None
    question = Message("user", (UNFILLED._replace(image=made_up_file(*_LARGE_IMAGE)), Part(_QUESTIONS[0])))
    chat = Conversation("a made-up chat with an image", (question,))
    placeholder = model.merger.images.placeholder_id
    ids = [placeholder if token < 0 else token for token in model.merger.prompt_for(chat, chat.messages)]
    return Probe(chat.source, Request.of(chat, model.recipe.preprocessing.chat_template_args), ids, [], False)


def real_rows(model: Model) -> list[Row]:
    """Returns a few rows of the evaluation data, or else the training data. Nothing is downloaded for them."""
    recipe = model.stored.recipe
    key, source = next(recipe.data.sources("eval"), None) or next(recipe.data.sources("train"))
    if not source.is_local:
        return []
    source = recipe.data.completed(source)
    parser = RecordParser(source, recipe.trainer.task)
    rows = []
    with suppress(FtcliError, OSError):
        kept = list(kept_records(source, find(source, "eval" in key), parser.wanted, among=_LOOKED_AT))
        for record in kept[:: max(1, len(kept) // _ROWS)][:_ROWS]:
            with suppress(FtcliError):
                rows.append(parser.parse(record))
    return rows


def _made_up_rows(model: Model) -> list[Row]:
    """Returns a made-up text, or chats of one and two turns that have the run's fixed prompt and new tokens."""
    run = model.stored
    if not run.has_chats:
        return [Document("a made-up text", " ".join([*_QUESTIONS, _ANSWER]))]
    prompt = FixedPrompt(fixed_system(run)) if obstacle_to_baking(run) else fixed_prompt(run)
    answer = _message("assistant", _ANSWER)
    tokens = model.merger.tokens
    added = [token for token in run.recipe.preprocessing.new_special_tokens if not tokens.reserved.search(token)]
    first = _message("user", prompt.wrapped(" ".join([_QUESTIONS[0], *added[:_ADDED_TOKENS]])))
    second = _message("user", prompt.wrapped(_QUESTIONS[1]))
    opening: tuple[Message, ...] = (first, answer)
    if prompt.system:
        opening = (_message("system", prompt.system), *opening)
    rows: list[Row] = [Conversation("a made-up chat", opening)]
    if model.merger.renderer.template:
        rows.append(Conversation("a made-up chat of two turns", (*opening, second, answer)))
    return rows


def _message(role: str, text: str) -> Message:
    return Message(role, (Part(text),), 1.0 if role == "assistant" else None)


def _probes(model: Model, rows: list[Row], is_real: bool) -> Iterator[Probe]:
    """Yields a probe for each of the rows that the model can take."""
    config = model.base.text_config
    for row in rows:
        assert not isinstance(row, HeadRow)
        with suppress(UnfitError):
            request, prompt, answer = _document(model, row) if isinstance(row, Document) else _chat(model, row)
            answer = answer[:_ANSWER_TOKENS]
            length = len(prompt) + len(answer)
            is_known = max(prompt + answer, default=0) < config.vocab_size
            is_wanted = isinstance(row, Document) != model.stored.has_chats
            if prompt and answer and is_known and is_wanted and length < (context_length(config) or 1e9):
                yield Probe(row.source, request, prompt, answer, is_real)


def _document(model: Model, row: Document) -> tuple[Request, list[int], list[int]]:
    """Returns the request, prompt ids and answer ids for raw text, whose first words are the prompt."""
    tokens = model.merger.tokens
    start = " ".join(row.text[:1000].split(" ")[:8])
    prompt, answer = tokens.encode_pair(start, row.text[len(start) : 1000])
    request = Request([{"role": "user", "content": start}], None, {})
    return request, list(led_by(tokens.leading_ids, prompt)), list(answer)


def _chat(model: Model, row: Conversation | Preference | PromptRow) -> tuple[Request, list[int], list[int]]:
    """Returns the request, prompt ids and answer ids for a conversation's last trained answer."""
    if isinstance(row, PromptRow):
        chat = row.prompt._replace(messages=(*row.prompt.messages, _message("assistant", row.answer or _ANSWER)))
    elif isinstance(row, Preference):
        chat = row.sides[0]
    else:
        chat = row
    last = max((index for index, message in enumerate(chat.messages) if message.weight), default=0)
    if not has_prompt(chat.messages[:last]) or chat.messages[last].blank or chat.images:  # see `image_probe`
        raise UnfitError
    turn = model.merger.last_turn(chat, chat.messages[: last + 1])
    request = Request.of(chat._replace(messages=chat.messages[:last]), model.recipe.preprocessing.chat_template_args)
    return request, list(turn.prompt), list(turn.answer)
