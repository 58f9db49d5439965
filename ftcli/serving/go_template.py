"""Writes a template for Ollama that gives the model the text that it was trained on.

Ollama's templates are Go's, not Jinja. So the chat template is run on made-up messages, and the text that it puts
between them becomes the Go template's. Tools are left out, since Ollama rewrites their JSON.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ftcli.data.encode.tokens import UnfitError
from ftcli.errors import InputError
from ftcli.serving.baking import FixedPrompt

USE_LLAMA_SERVER = "Export with --format gguf, and serve that with llama-server."
Render = Callable[[list[dict[str, Any]]], str]  # messages to the text that asks for an answer, without any BOS
_MARK = re.compile(r"Mzq(\d)")  # a made-up message's content, which no template has
_REASONING = "Mzr"
_IS_LAST = "eq (len (slice $.Messages $i)) 1"
# Ollama's templates can neither trim nor subtract. Byte 32 is the space, and those below it are controls.
_TRIMMING = """\
{{- define "trim" }}{{ if . }}
{{- if le (index . 0) 32 }}{{ template "trim" (slice . 1) }}{{ else }}{{ template "trim_end" . }}{{ end }}
{{- end }}{{ end }}
{{- define "trim_end" }}{{ if . }}{{ $last := len (slice . 1) }}
{{- if le (index . $last) 32 }}{{ template "trim_end" (slice . 0 $last) }}{{ else }}{{ . }}{{ end }}
{{- end }}{{ end }}"""


def for_chats(render: Render, prompt: FixedPrompt, reasoning_tags: tuple[str, str] | None) -> str:
    """Returns the Go template that writes what `render` does, for a system message and any number of turns."""
    start, opening = _between(render, "user")
    after_user, after_answer = _between(render, "user", "assistant", "user")[1:3]
    question = _printed(_wrapped(prompt), _trimming(render, 0, "user"))
    answer = _printed(".Content", _trimming(render, 1, "user", "assistant", "user"))
    beginning, before_last_question = _with_system(render, prompt, start)
    lines = [
        beginning,
        "{{- range $i, $_ := .Messages }}",
        '{{- if eq .Role "user" }}' + before_last_question + question,
        "{{- if " + _IS_LAST + " }}" + _text(opening) + "{{ end }}",
        '{{- else if eq .Role "assistant" }}' + _before_answer(render, after_user) + answer,
        "{{- if not (" + _IS_LAST + ") }}" + _text(after_answer) + "{{ end }}",
        "{{- end }}" + _declared(reasoning_tags),
        "{{- end }}",
    ]
    template = "\n".join(lines)
    if '{{ template "trim' in template:
        template += f"\n{_TRIMMING}"
    return template


def for_plain_text(prompt: FixedPrompt, reasoning_tags: tuple[str, str] | None) -> str:
    """Returns the template for a model that was trained with no chat template: the last message alone."""
    last = "{{ if " + _IS_LAST + " }}" + _printed(_wrapped(prompt)) + "{{ end }}"
    return "{{ range $i, $_ := .Messages }}" + last + _declared(reasoning_tags) + "{{ end }}"


def _with_system(render: Render, prompt: FixedPrompt, start: str) -> tuple[str, str]:
    """Returns what comes before the first user's message, and what comes before the last alone."""
    try:
        before_system, after_system, _ = _between(render, "system", "user")
    except InputError:
        if prompt.system:
            raise
        return _text(start), ""
    system = f"(or $.System {_string(prompt.system)})" if prompt.system else "$.System"
    given = _printed(system, _trimming(render, 0, "system", "user")) + _text(after_system)
    two_turns = ("system", "user", "assistant", "user")
    if before_system == start and _MARK.findall(render(_messages(*two_turns))) == ["1", "2", "0", "3"]:  # as Mistral
        return _text(start), "{{ if and (" + _IS_LAST + ") " + system + " }}" + given + "{{ end }}"
    _between(render, *two_turns)  # which raises for any other order
    return "{{ if " + system + " }}" + _text(before_system) + given + "{{ else }}" + _text(start) + "{{ end }}", ""


def _before_answer(render: Render, after_user: str) -> str:
    """Returns what leads to an earlier answer, with its reasoning if the chat template keeps that."""
    messages = _messages("user", "assistant", "user")
    messages[1]["reasoning_content"] = _REASONING
    with suppress(UnfitError):
        before, is_kept, after = _MARK.split(render(messages))[2].partition(_REASONING)
        if is_kept:
            reasoned = _text(before) + "{{ .Thinking }}" + _text(after)
            return "{{ if .Thinking }}" + reasoned + "{{ else }}" + _text(after_user) + "{{ end }}"
    return _text(after_user)


def _declared(reasoning_tags: tuple[str, str] | None) -> str:
    """Returns a branch that prints nothing. Ollama splits a reply at the bare text around the last `.Thinking`."""
    if not reasoning_tags:
        return ""
    return "{{ if false }}" + "{{ .Thinking }}".join(reasoning_tags) + "{{ end }}"


def _messages(*roles: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": f"Mzq{index}"} for index, role in enumerate(roles)]


def _between(render: Render, *roles: str) -> list[str]:
    """Returns the text before, between and after messages of these roles."""
    cause = "No template for Ollama can be made, because"
    try:
        pieces = _MARK.split(render(_messages(*roles)))
    except UnfitError as error:
        raise InputError(f"{cause} {error.args[0]}.\n  {USE_LLAMA_SERVER}") from error
    if pieces[1::2] != [str(index) for index in range(len(roles))]:
        raise InputError(f"{cause} the chat template moves messages.\n  {USE_LLAMA_SERVER}")
    return pieces[::2]


def _trimming(render: Render, index: int, *roles: str) -> str | None:
    """Returns the name of the Go template that trims as the chat template does the message at `index`."""
    for name, padding in (("trim", " {} "), ("trim_end", "{} ")):
        padded = _messages(*roles)
        padded[index]["content"] = padding.format(padded[index]["content"])
        if render(padded) == render(_messages(*roles)):
            return name
    return None


def _wrapped(prompt: FixedPrompt) -> str:
    """Returns the expression for a user's message."""
    if not prompt.wraps:
        return ".Content"
    return f"(print {' .Content '.join(map(_string, prompt.pieces))})"


def _printed(expression: str, trimming: str | None = None) -> str:
    """Returns the action that prints an expression, through the Go template `trimming` if there is one."""
    if trimming:
        expression = f'template "{trimming}" {expression}'
    return "{{ " + expression + " }}"


def _text(text: str) -> str:
    return _printed(_string(text)) if text else ""


def _string(text: str) -> str:
    """Returns a Go string, in which no brace, quote or space means anything."""
    return json.dumps(text, ensure_ascii=False)
