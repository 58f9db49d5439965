"""Ollama: a Modelfile that gives the model the text that it was trained on, and a private server to try it in.

Ollama's templates are Go's, not Jinja. So the chat template is run on made-up messages, and the text that it puts
between them becomes the Go template's.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.data.encode.tokens import UnfitError
from ftcli.errors import InputError
from ftcli.processes import LOOPBACK, free_port
from ftcli.serving.baking import FixedPrompt
from ftcli.serving.programs import SKIP_CHECK, Server, run_tool, serving
from ftcli.serving.requests import Request

Render = Callable[[list[dict[str, Any]]], str]  # messages to the text that asks for an answer, without any BOS
_MARK = re.compile(r"Mzq(\d)")
_NAME = "export"


def go_template(render: Render, prompt: FixedPrompt) -> str:
    """For a system message and any number of turns. Tools are left out, since Ollama rewrites their JSON."""
    start, opening = _between(render, "user")
    after_user, after_answer = _between(render, "user", "assistant", "user")[1:3]
    try:
        before_system, after_system, _ = _between(render, "system", "user")
    except InputError:
        if prompt.system:
            raise
        beginning = _text(start)
    else:
        usual = before_system + prompt.system + after_system if prompt.system else start
        given = _text(before_system) + "{{ .System }}" + _text(after_system)
        beginning = "{{ if .System }}" + given + "{{ else }}" + _text(usual) + "{{ end }}"
    lines = [
        beginning,
        "{{- range $i, $_ := .Messages }}",
        '{{- if eq .Role "user" }}' + _wrapped(prompt),
        "{{- if eq (len (slice $.Messages $i)) 1 }}" + _text(opening) + "{{ else }}" + _text(after_user) + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        "{{- if ne (len (slice $.Messages $i)) 1 }}" + _text(after_answer) + "{{ end }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)


def plain_go_template(prompt: FixedPrompt) -> str:
    """For a model that was trained with no chat template: the last message alone."""
    is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    return "{{ range $i, $_ := .Messages }}" + is_last + _wrapped(prompt) + "{{ end }}{{ end }}"


def _between(render: Render, *roles: str) -> list[str]:
    """The text before, between and after messages of these roles."""
    fix = "Export with --format gguf, and serve that with llama-server."
    try:
        pieces = _MARK.split(render([{"role": role, "content": f"Mzq{index}"} for index, role in enumerate(roles)]))
    except UnfitError as error:
        raise InputError(f"No template for Ollama can be made, because {error.args[0]}.\n  {fix}") from error
    if pieces[1::2] != [str(index) for index in range(len(roles))]:
        raise InputError(f"No template for Ollama can be made, because the chat template moves messages.\n  {fix}")
    return pieces[::2]


def _wrapped(prompt: FixedPrompt) -> str:
    return "{{ .Content }}".join(map(_text, prompt.pieces))


def _text(text: str) -> str:
    """As a Go string, in which no brace, quote or space means anything."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


def modelfile(weights: str, template: str, system: str | None, stops: Sequence[str], context: int) -> str:
    """`weights` is the name of the GGUF file beside it."""
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""']
    if system and '"""' not in system and system.replace("\n", "").isprintable():  # the template has it in any case
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines.append(f"PARAMETER num_ctx {context}")
    lines += ["# Ollama's default penalises the tokens of the prompt, which changes greedy answers."]
    lines.append("PARAMETER repeat_penalty 1")
    return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class OllamaServer:
    """What a running Ollama makes of a chat."""

    server: Server

    def text(self, request: Request) -> str:
        """That which it would give the model."""
        return str(self._chat(request, _debug_render_only=True)["_debug_info"]["rendered_template"])

    def answer(self, request: Request, most: int) -> tuple[int, bool]:
        """The number of the prompt's tokens, and whether a greedy answer ends by itself within `most`."""
        said = self._chat(request, options={"temperature": 0, "num_predict": most})
        return said.get("prompt_eval_count", 0), said.get("done_reason") == "stop"

    def _chat(self, request: Request, **more: Any) -> Any:
        return self.server.ask("/api/chat", {"model": _NAME, "messages": request.messages, "stream": False, **more})


def find_ollama() -> str | None:
    """The program, if it is on PATH."""
    return shutil.which("ollama")


@contextmanager
def serve(program: str, modelfile_path: Path, work: Path) -> Iterator[OllamaServer]:
    """One with its own port and store of models, so that the user's Ollama is not touched, and with no network."""
    port = free_port()
    private = {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(work)}
    private["OLLAMA_MODELS"] = str(work / "ollama")
    with serving(Server("Ollama", port), [program, "serve"], "/api/version", work, private) as server:
        run_tool("ollama create", [program, "create", _NAME, "-f", modelfile_path], work, SKIP_CHECK, private)
        yield OllamaServer(server)
