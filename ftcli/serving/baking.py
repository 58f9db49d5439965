"""Bakes a recipe's prompt into a chat template, so that a client sends only its text.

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
    """This is the fixed text and the template arguments that a recipe puts around every user's text."""

    system: str | None = None
    pieces: tuple[str, ...] = ("", "")  # of the user's message; the text goes between each two
    template_args: dict[str, Any] = field(default_factory=dict)
    unset_args: tuple[str, ...] = ()  # variables that a server defines, and training did not

    @property
    def wraps(self) -> bool:
        """Returns whether a user's message becomes anything but its text."""
        return self.pieces != ("", "")

    def wrapped(self, text: str) -> str:
        """Returns the user's message that the model sees for a client's `text`."""
        return text.join(self.pieces)

    def bare(self, request: Request) -> Request | None:
        """Returns the request without the parts that a baked template adds, as a client would send it.

        Returns None if the baked template cannot make `request` of anything that a client sends.
        """
        if self.system and request.messages[0]["role"] != "system":
            return None
        first, *rest = map(re.escape, self.pieces)
        pattern = re.compile(first + "(?P<text>.*)" + "(?P=text)".join(rest), re.DOTALL)
        messages = request.messages
        if messages[0] == {"role": "system", "content": self.system}:
            messages = messages[1:]
        sent = []
        for message in messages:
            if message["role"] != "user":
                sent.append(message)
                continue
            match = pattern.fullmatch(message["content"])
            if not match:
                return None
            sent.append(message | {"content": match["text"]})
        if any(request.template_args.get(name, value) != value for name, value in self.template_args.items()):
            return None
        if request.template_args.keys() & self.unset_args:
            return None
        others = {name: value for name, value in request.template_args.items() if name not in self.template_args}
        return Request(sent, request.tools, others)


def baked(template: str, prompt: FixedPrompt, as_parts: bool) -> str:
    """Returns the chat template with lines before it that add the fixed prompt and set its arguments.

    `as_parts` says that the template takes a message's content only as a list. A client's system message wins.
    """
    lines = ""
    if prompt.system or prompt.wraps or as_parts:
        lines = _rewriting(prompt, as_parts)
    values = {name: _literal(value) for name, value in prompt.template_args.items()}
    values |= dict.fromkeys(prompt.unset_args, "not_given_in_training")  # an undefined name
    lines += "".join(f"{{%- set {name} = {value} -%}}\n" for name, value in values.items())
    if not lines:
        return template
    return lines + '{{- "" }}' + template  # the empty text keeps -%} from trimming the template's start


def has_baked_prompt(template: str) -> bool:
    """Returns whether a chat template has the lines that `baked` adds for a fixed prompt."""
    return template.startswith(_REWRITING.partition("\n")[0])


def _rewriting(prompt: FixedPrompt, as_parts: bool) -> str:
    """Returns the Jinja that rewrites `messages`."""
    fillings = {
        "SYSTEM": "",
        "WRAPPED": " + baked.text + ".join(map(_literal, prompt.pieces)),
        "IN_PARTS": "true" if as_parts else "baked.others",
    }
    if prompt.system:
        content = [{"type": "text", "text": prompt.system}] if as_parts else prompt.system
        fillings["SYSTEM"] = _SYSTEM.replace("MESSAGE", _literal({"role": "system", "content": content}))
    # In one pass, since the prompt itself may hold these names.
    return re.sub("|".join(fillings), lambda name: fillings[name[0]], _REWRITING)


def plain_template(start: str) -> str:
    """Returns the template for a model that was trained with none: the last message alone, after `start`."""
    return f'{{{{- {_literal(start)} + messages[-1]["content"] -}}}}'


def _literal(value: Any) -> str:
    """Returns a value as Jinja writes it, which is as JSON does but for null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
