"""Baking a recipe's prompt into a chat template, so that a client sends only its text.

The template itself is not edited. A few lines before it rewrite `messages`, in Jinja that llama.cpp's engine reads too.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from ftcli.serving.requests import Request

_REWRITING = """\
{#- The prompt that this model was tuned with. A client sends only its text. -#}
{%- set baked = namespace(messages=[], text="", others=[]) -%}
SYSTEM{%- for message in messages -%}
    {%- if message["role"] == "user" -%}
        {%- set baked.text = "" -%}
        {%- set baked.others = [] -%}
        {%- if message["content"] is string -%}
            {%- set baked.text = message["content"] -%}
        {%- else -%}
            {%- for part in message["content"] -%}
                {%- if part["type"] == "text" -%}
                    {%- set baked.text = baked.text + part["text"] -%}
                {%- else -%}
                    {%- set baked.others = baked.others + [part] -%}
                {%- endif -%}
            {%- endfor -%}
        {%- endif -%}
        {%- set baked.text = WRAPPED -%}
        {%- if IN_PARTS -%}
            {%- set content = baked.others + [{"type": "text", "text": baked.text}] -%}
            {%- set baked.messages = baked.messages + [{"role": "user", "content": content}] -%}
        {%- else -%}
            {%- set baked.messages = baked.messages + [{"role": "user", "content": baked.text}] -%}
        {%- endif -%}
    {%- else -%}
        {%- set baked.messages = baked.messages + [message] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = baked.messages -%}
"""
_SYSTEM = """\
{%- if messages[0]["role"] != "system" -%}
    {%- set baked.messages = [MESSAGE] -%}
{%- endif -%}
"""


@dataclass(frozen=True)
class FixedPrompt:
    """What a recipe puts around every user's text."""

    system: str | None = None
    pieces: tuple[str, ...] = ("", "")  # of the user's message; the text goes between each two
    template_args: dict[str, Any] = field(default_factory=dict)
    unset_args: tuple[str, ...] = ()  # variables that a server defines, and training did not

    @property
    def wraps(self) -> bool:
        """Returns whether a user's message becomes anything but its text."""
        return self.pieces != ("", "")

    def wrapped(self, text: str) -> str:
        return text.join(self.pieces)

    def bare(self, request: Request) -> Request | None:
        """What a client sends to a baked template, for the model to see `request`. None if nothing gives that."""
        if self.system and request.messages[0]["role"] != "system":
            return None
        first, *rest = map(re.escape, self.pieces)
        pattern = re.compile(first + "(?P<text>.*)" + "(?P=text)".join(rest), re.DOTALL)
        messages = request.messages[request.messages[0] == {"role": "system", "content": self.system} :]
        sent = []
        for message in messages:
            if message["role"] != "user":
                sent.append(message)
            elif match := pattern.fullmatch(message["content"]):
                sent.append(message | {"content": match["text"]})
            else:
                return None
        if any(request.template_args.get(name, value) != value for name, value in self.template_args.items()):
            return None
        if request.template_args.keys() & self.unset_args:
            return None
        others = {name: value for name, value in request.template_args.items() if name not in self.template_args}
        return Request(sent, request.tools, others)


def baked(template: str, prompt: FixedPrompt, as_parts: bool) -> str:
    """`as_parts` says that the template takes a message's content only as a list. A client's system message wins."""
    system = [{"type": "text", "text": prompt.system}] if as_parts else prompt.system
    fillings = {
        "SYSTEM": _SYSTEM.replace("MESSAGE", _literal({"role": "system", "content": system})) if prompt.system else "",
        "WRAPPED": " + baked.text + ".join(map(_literal, prompt.pieces)),
        "IN_PARTS": "true" if as_parts else "baked.others",
    }
    lines = re.sub("|".join(fillings), lambda name: fillings[name[0]], _REWRITING)
    if not (prompt.system or prompt.wraps or as_parts):
        lines = ""
    values = {name: _literal(value) for name, value in prompt.template_args.items()}
    values |= dict.fromkeys(prompt.unset_args, "not_given_in_training")  # an undefined name
    lines += "".join(f"{{%- set {name} = {value} -%}}\n" for name, value in values.items())
    return lines + '{{- "" }}' + template if lines else template


def plain_template(start: str) -> str:
    """Returns the template for a model that was trained with none: the last message alone, after `start`."""
    return f'{{{{- {_literal(start)} + messages[-1]["content"] -}}}}'


def _literal(value: Any) -> str:
    """As Jinja writes it, which is as JSON does but for null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
