"""The chats that an export is tried on: a few of the run's own rows if their file is here, and two made-up ones."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import NamedTuple

from ftcli.commands.export.prompt import fixed_prompt, fixed_system, obstacle_to_baking
from ftcli.commands.saved_run import Model
from ftcli.data.encode.merging import has_prompt
from ftcli.data.encode.replies.reader import END_THINK, THINK
from ftcli.data.encode.tokens import UnfitError, led_by
from ftcli.data.formats.conversation import Conversation, Document, Message, Part, Preference, PromptRow, Row
from ftcli.data.formats.images import UNFILLED
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import selected
from ftcli.data.sources.files import Reading
from ftcli.data.sources.reading import find, read_all
from ftcli.errors import FtcliError
from ftcli.model.positions import context_length
from ftcli.serving.baking import FixedPrompt
from ftcli.serving.requests import Request

_ROWS = 8
_LOOKED_AT = 2000  # records, over which those rows are spread
_MOST_TOKENS = 4096  # in the rows together, padding included
_ANSWER_TOKENS = 24
_ADDED_TOKENS = 16
_LARGE_IMAGE = (1600, 1200)
_QUESTIONS = ("My ferry leaves at 9:40 from the café pier. Can I change my ticket?", "And what does it cost?")
_ANSWER = "Yes, at the harbour office, until ten minutes before it sails."


class Probe(NamedTuple):
    """A prompt as a client sends it, and as training tokenised it."""

    source: str
    request: Request
    prompt: list[int]
    answer: list[int]  # the start of the right one
    is_real: bool


def build_probes(model: Model) -> list[Probe]:
    """Returns the probes, each with all that a client sends to the plain chat template."""
    real = [probe for probe in _probes(model, _own_rows(model), is_real=True) if len(probe.prompt) <= _MOST_TOKENS // 2]
    longest = accumulate((len(probe.prompt) + len(probe.answer) for probe in real), max)
    fitting = sum(count * length <= _MOST_TOKENS for count, length in enumerate(longest, 1))
    return [*real[:fitting], *_probes(model, _made_up_rows(model), is_real=False)]


def as_sent(probes: Sequence[Probe], supplied: FixedPrompt) -> list[Probe]:
    """Returns the probes that an export can be sent, without the parts that it has `supplied` itself."""
    return [probe._replace(request=sent) for probe in probes if (sent := supplied.bare(probe.request))]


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
    opener, closer = (replies.reasoning_opener, replies.reasoning_closer) if has_tags else (THINK, END_THINK)
    for probe in probes:
        prompt = model.merger.tokens.decode(probe.prompt)
        is_ruled_out = prompt.rstrip().endswith(closer)
        if not is_ruled_out and (has_tags or opener in prompt + model.merger.tokens.decode(probe.answer)):
            return opener, closer
    return None


def image_probe(model: Model) -> Probe:
    """A made-up chat with an image that is larger than most limits. Its ids are the model's own."""
    from ftcli.data.images.pixels import made_up_file

    assert model.merger.images is not None
    asked = Message("user", (UNFILLED._replace(image=made_up_file(*_LARGE_IMAGE)), Part(_QUESTIONS[0])))
    chat = Conversation("a made-up chat with an image", (asked,))
    ids = [model.merger.images.placeholder_id if i < 0 else i for i in model.merger.prompt_for(chat, chat.messages)]
    return Probe(chat.source, Request.of(chat, model.recipe.preprocessing.chat_template_args), ids, [], False)


def _own_rows(model: Model) -> list[Row]:
    """Of the evaluation data, or else the training data. Nothing is downloaded for them."""
    recipe = model.stored.recipe
    key, source = next(recipe.data.sources("eval"), None) or next(recipe.data.sources("train"))
    source = recipe.data.completed(source)
    parser = RecordParser(source, recipe.trainer.task)
    rows = []
    with suppress(FtcliError, OSError):
        records = read_all(find(source, "eval" in key), Reading(source, parser.wanted)) if source.is_local else ()
        kept = [record for _, record, is_kept in islice(selected(source, records), _LOOKED_AT) if is_kept]
        for record in kept[:: max(1, len(kept) // _ROWS)][:_ROWS]:
            with suppress(FtcliError):
                rows.append(parser.parse(record))
    return rows


def _made_up_rows(model: Model) -> list[Row]:
    stored = model.stored
    if not stored.has_chats:
        return [Document("a made-up text", " ".join([*_QUESTIONS, _ANSWER]))]
    prompt = FixedPrompt(fixed_system(stored)) if obstacle_to_baking(stored) else fixed_prompt(stored)
    answer = _message("assistant", _ANSWER)
    tokens = model.merger.tokens
    added = [token for token in stored.recipe.preprocessing.new_special_tokens if not tokens.reserved.search(token)]
    first = _message("user", prompt.wrapped(" ".join([_QUESTIONS[0], *added[:_ADDED_TOKENS]])))
    second = _message("user", prompt.wrapped(_QUESTIONS[1]))
    opening = (_message("system", prompt.system), first, answer) if prompt.system else (first, answer)
    rows: list[Row] = [Conversation("a made-up chat", opening)]
    if model.merger.renderer.template:
        rows.append(Conversation("a made-up chat of two turns", (*opening, second, answer)))
    return rows


def _message(role: str, text: str) -> Message:
    return Message(role, (Part(text),), 1.0 if role == "assistant" else None)


def _probes(model: Model, rows: list[Row], is_real: bool) -> Iterator[Probe]:
    """Of the rows that the model can take."""
    config = model.base.text_config
    for row in rows:
        with suppress(UnfitError):
            request, prompt, answer = _document(model, row) if isinstance(row, Document) else _chat(model, row)
            answer = answer[:_ANSWER_TOKENS]
            length = len(prompt) + len(answer)
            is_known = max(prompt + answer, default=0) < config.vocab_size
            is_wanted = isinstance(row, Document) != model.stored.has_chats
            if prompt and answer and is_known and is_wanted and length < (context_length(config) or 1e9):
                yield Probe(row.source, request, prompt, answer, is_real)


def _document(model: Model, row: Document) -> tuple[Request, list[int], list[int]]:
    """Its first words are the prompt."""
    tokens = model.merger.tokens
    start = " ".join(row.text[:1000].split(" ")[:8])
    prompt, answer = tokens.encode_pair(start, row.text[len(start) : 1000])
    request = Request([{"role": "user", "content": start}], None, {})
    return request, list(led_by(tokens.leading_ids, prompt)), list(answer)


def _chat(model: Model, row: Conversation | Preference | PromptRow) -> tuple[Request, list[int], list[int]]:
    """Up to its last answer."""
    if isinstance(row, PromptRow):
        chat = row.prompt._replace(messages=(*row.prompt.messages, _message("assistant", row.answer or _ANSWER)))
    else:
        chat = row.sides[0] if isinstance(row, Preference) else row
    last = max((index for index, message in enumerate(chat.messages) if message.weight), default=0)
    if not has_prompt(chat.messages[:last]) or chat.messages[last].blank or chat.images:  # see `image_probe`
        raise UnfitError
    turn = model.merger.last_turn(chat, chat.messages[: last + 1])
    request = Request.of(chat._replace(messages=chat.messages[:last]), model.recipe.preprocessing.chat_template_args)
    return request, list(turn.prompt), list(turn.answer)
