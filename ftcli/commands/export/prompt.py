"""Finds what a run's model expects around a user's text: what can be baked in, and what a client must send."""

from contextlib import suppress
from typing import Any

from ftcli.commands.export.options import quoted
from ftcli.commands.model_source import Model, ModelSource
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.rendering import Chat
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.records import loose
from ftcli.errors import InputError, listing
from ftcli.recipe import template
from ftcli.recipe.data import Source
from ftcli.serving.baking import FixedPrompt

# The variables that llama-server gives every template, each with a value like the server's.
_SERVER_VARIABLES = {
    "date_string": "01 Jan 2000",
    "datetime": "Jan 01 2000",
    "enable_thinking": True,
    "preserve_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}


def render_prompt(model: Model, messages: list[dict[str, Any]], template_args: dict[str, Any] | None = None) -> str:
    """Returns the text that asks the run's model for an answer. The run must have a chat template."""
    renderer = model.merger.renderer
    assert isinstance(renderer, ChatRenderer)
    return renderer.chat.render(Chat(messages, None, template_args), opened=True)


def server_variables(model: Model) -> list[str]:
    """Returns the variables that training left undefined, and with which llama-server would change the prompt."""
    if not model.merger.renderer.template:
        return []
    question = {"role": "user", "content": "a"}
    messages = [question, {"role": "assistant", "content": "b", "reasoning_content": "c"}, question]
    names = []
    for name in sorted(_SERVER_VARIABLES.keys() - model.recipe.preprocessing.chat_template_args.keys()):
        with suppress(UnfitError):
            if render_prompt(model, messages, {name: _SERVER_VARIABLES[name]}) != render_prompt(model, messages):
                names.append(name)
    return names


def fixed_system(run: ModelSource) -> str | None:
    """Returns the system message that every training row had, or None if there is no such message."""
    written = {source.system for source in run.chat_sources}
    if len(written) > 1 or not run.has_chats:
        return None
    text = written.pop()
    if text:  # the recipe gives it
        return None if _columns(text) else _pieces(text)[0]
    if len(run.state.systems) == 1:  # the rows give it
        return run.state.systems[0] or None
    return None


def fixed_prompt(run: ModelSource) -> FixedPrompt:
    """Returns the fixed words that training put around each user's text. Raises if its prompts had more."""
    obstacle = obstacle_to_baking(run)
    if obstacle:
        raise InputError(f"--bake-prompt: {obstacle}.\n  Leave the flag out; the export says what a client must send.")
    pieces = _pieces(run.chat_sources[0].prompt or "{prompt}")
    return FixedPrompt(fixed_system(run), pieces, run.recipe.preprocessing.chat_template_args)


def obstacle_to_baking(run: ModelSource) -> str | None:
    """Returns why a chat template cannot build this run's prompts from a client's text, or None if it can."""
    source, *others = run.chat_sources
    columns = _columns(source.prompt or "{prompt}")
    if not run.has_chats:
        return "this run was trained on raw text, and has no prompt"
    if run.has_images:
        return "this run's prompts have images"
    if any((other.system, other.prompt) != (source.system, source.prompt) for other in others):
        return "the run's sources have different templates"
    if len(columns) != 1:
        return f"the prompt is made from {len(columns)} columns ({listing(columns)}), and a client sends one text"
    in_system = _columns(source.system or "")
    if in_system:
        return f"the system message is made from the column {listing(in_system)}"
    if loose(columns[0]) in map(loose, source.map or ()):
        return f"data.map rewrites the column {columns[0]}"
    return None


def _columns(text: str) -> list[str]:
    names = (name for name in template.columns(text) if not name.startswith(template.LITERAL))
    return list({loose(name): name for name in names}.values())


def _pieces(text: str) -> tuple[str, ...]:
    """Returns the fixed words before, between and after a template's columns."""
    first, *rest = template.split(text)
    pieces = [first]
    for name, after in zip(rest[::2], rest[1::2], strict=True):
        if name.startswith(template.LITERAL):
            pieces[-1] += f"{{{name.removeprefix(template.LITERAL)}}}{after}"
        else:
            pieces.append(after)
    return tuple(pieces)


def client_needs(run: ModelSource, supplied: FixedPrompt, is_chat: bool, has_tools: bool, public: bool) -> list[str]:
    """Lists what a client must send beyond its text, given what the export has `supplied`.

    A `public` list quotes nothing from the rows.
    """
    needs = []
    if not is_chat:
        needs.append("The text itself, to /v1/completions: this model has no chat template")
    if run.has_chats:
        for source in run.chat_sources:
            needs += _for_source(source, supplied)
    if not supplied.system and not any(source.system for source in run.chat_sources):
        system = fixed_system(run)
        if system and public:
            needs.append("The system message that the training rows had")
        elif system:
            needs.append(f"The system message {quoted(system)}")
        elif any(run.state.systems):
            needs.append("A system message like those of the training rows")
    arguments = run.recipe.preprocessing.chat_template_args
    if arguments != supplied.template_args:
        needs.append(f"chat_template_kwargs of {quoted(arguments)}")
    if run.has_images:
        needs.append("Its images, in the place that the training rows had them: by default, before the text")
    if has_tools:
        needs.append("Its tools, with each request")
    return list(dict.fromkeys(needs))


def _for_source(source: Source, supplied: FixedPrompt) -> list[str]:
    needs = []
    if source.system and not supplied.system:
        needs.append(f"The system message {quoted(source.system)}")
    if source.prompt and _pieces(source.prompt) != supplied.pieces:
        need = f"Each user's message as {quoted(source.prompt)}"
        if source.fallback_prompt:
            need += f", or where a column is blank {quoted(source.fallback_prompt)}"
        needs.append(need)
    shown = {loose(name) for name in _columns(f"{source.system or ''}{source.prompt or ''}")}
    return needs + [f"{name} as data.map rewrites it" for name in source.map or () if loose(name) in shown]
