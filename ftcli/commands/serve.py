"""Serves a run, or any other model that writes text, through OpenAI's chat completions API."""

import os
import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from ftcli.commands.generate.opening import Asking, open_asked
from ftcli.commands.generate.prompts import PromptEncoder
from ftcli.commands.given import is_url
from ftcli.commands.model_source import Model, ModelSource, open_model
from ftcli.data.formats.conversation import Conversation, PromptRow
from ftcli.errors import InputError, RunError, first_line, is_out_of_memory
from ftcli.generation.local import LocalGenerator
from ftcli.generation.server.app import ChatServer, is_loopback
from ftcli.generation.server.calls import CallQueue, ModelCall
from ftcli.generation.server.protocol import ApiError
from ftcli.generation.server.responder import Drawing, Responder
from ftcli.generation.types import Ids, SamplingParams
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe import template
from ftcli.recipe.flags import sampling_of
from ftcli.recipe.sampling import Sampling

_DEFAULTS = Sampling(max_new_tokens=1024, temperature=1)  # for what a request leaves out. OpenAI's temperature is 1
_LEAST_TEMPERATURE = 1e-4  # a lower one is greedy, since dividing by it would overflow


class Address(NamedTuple):
    """The flags that say where a server listens, and whom it serves."""

    host: str
    port: int
    api_key_variable: str | None


def serve(
    asking: Asking, address: Address, bakes_prompt: bool, observer: Observer, on_ready: Callable[[str], None]
) -> NoReturn:
    """Loads the model, gives `on_ready` the server's URL, and answers requests until it is interrupted."""
    key = _key(address)
    defaults = sampling_of(_DEFAULTS, asking.sampling)
    if is_url(asking.model):
        raise InputError(f"{asking.model} is a server already.\n  Give a run, or a model's folder or Hub id.")
    source = open_asked(asking, observer)
    if not (source.recipe.trainer.generates and source.has_chats):
        raise InputError(f"{source.name} does not answer conversations.\n  Use `ftcli generate`.")
    model = open_model(source, tuned=not asking.base)
    responder = _responder(model, PromptEncoder(model, asking.system, observer), defaults, bakes_prompt)
    if not bakes_prompt and _has_prompt_of_its_own(source):
        observer.note(
            "Messages reach the model as they are sent. --bake-prompt adds the run's system message and template"
        )

    with closing(ChatServer(source.name, address.host, address.port)) as server:
        calls = CallQueue()
        server.open(key, calls)
        runner = model.load(observer)
        on_ready(server.url)
        while True:
            try:
                episode = calls.answer_all(responder.answer)
                LocalGenerator(runner).submit([[episode]], responder.params._replace(multi_turn=True))()
            except (RunError, RuntimeError, MemoryError) as error:
                if not (isinstance(error, RunError) or is_out_of_memory(error)):
                    raise
                observer.warn(f"The requests under way have failed: {first_line(error)}")
                failed, calls = calls, CallQueue()
                server.open(key, calls)
                failed.close(ApiError(f"The model failed: {first_line(error)}", status=500))


def _key(address: Address) -> str | None:
    """Returns the key that clients must give. Only a server on loopback may do without."""
    name = address.api_key_variable
    if name and not os.environ.get(name):
        raise InputError(f"--api-key-variable: {name} is not set.\n  Set it to the key that clients are to give.")
    if not name and not is_loopback(address.host):
        fix = "Put a key in an environment variable, and name that with --api-key-variable."
        raise InputError(f"--host: other machines could reach {address.host}, and there is no key.\n  {fix}")
    return os.environ[name] if name else None


def _has_prompt_of_its_own(source: ModelSource) -> bool:
    """Returns whether training put a system message or fixed words around each row's text."""
    columns = source.chat_sources[0]
    has_fixed_words = bool(columns.prompt) and [columns.prompt] != [
        f"{{{name}}}" for name in template.columns(columns.prompt)
    ]
    return bool(columns.system or len(source.state.systems) == 1 or has_fixed_words)


def _responder(model: Model, encoder: PromptEncoder, defaults: Sampling, bakes_prompt: bool) -> Responder:
    config = model.base.text_config
    params = SamplingParams(defaults, model.stop_ids, config.vocab_size)
    responder = Responder(encoder.merger, params, context_length(config), partial(_drawing, defaults))
    if bakes_prompt:
        encoder.typed("text", {})  # raises now if the template needs several columns
        return replace(responder, rewrite=partial(_as_in_training, encoder))
    if encoder.system is not None:
        return replace(responder, rewrite=encoder.with_system)
    return responder


def _as_in_training(encoder: PromptEncoder, chat: Conversation) -> Conversation:
    """Puts each of the user's messages in the run's prompt template, and adds its system message if there is none."""
    messages = []
    for message in chat.messages:
        if message.role != "user":
            messages.append(message)
            continue
        row = encoder.typed(message.content, {})
        assert isinstance(row, PromptRow)
        messages += row.prompt.messages[-1:] if messages else row.prompt.messages
    return encoder.with_system(chat._replace(messages=tuple(messages)))


def _drawing(defaults: Sampling, call: ModelCall, prompt: Ids) -> Drawing:
    """Returns how a call's answer is drawn: as its request says, and otherwise by the defaults."""
    request = call.request
    asked = {
        "max_new_tokens": request.max_completion_tokens or request.max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
    }
    sampling = defaults.model_copy(update={name: value for name, value in asked.items() if value is not None})
    if sampling.temperature < _LEAST_TEMPERATURE:
        sampling = sampling.model_copy(update={"temperature": 0})
    if sampling.top_k is not None and sampling.top_k < 1:  # as vLLM's clients turn it off
        sampling = sampling.model_copy(update={"top_k": None})
    seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
    return Drawing(sampling, (*divmod(seed, 2**32), call.index))
