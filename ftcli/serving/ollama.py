"""Writes the settings of Ollama's Modelfile, and starts a private Ollama server to try them in."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.processes import LOOPBACK, free_port
from ftcli.serving.programs import SKIP_CHECK, Server, run_tool, serving
from ftcli.serving.requests import Answer, Request

BUILT_IN_RENDERERS = ("gemma4", "laguna", "nemotron_h")  # the model types whose prompts Ollama's code writes
_NAME = "export"


def settings(template: str, system: str | None, stops: Sequence[str], context: int) -> list[str]:
    """Returns the lines of a Modelfile that follow its FROM."""
    lines = [f'TEMPLATE """{template}"""']
    if system and '"""' not in system and system.replace("\n", "").isprintable():  # the template has it in any case
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines.append(f"PARAMETER num_ctx {context}")
    lines.append("# Ollama's default penalises the tokens of the prompt, which changes greedy answers.")
    lines.append("PARAMETER repeat_penalty 1")
    return lines


def gemma_4_settings(prompt: str) -> list[str]:
    """Returns the built-in renderer and parser that write this prompt.

    By default, Ollama turns thinking on, and guesses the renderer from the model's name and size.
    """
    renderer = "gemma4-large" if prompt.endswith("<channel|>") else "gemma4-small"
    parser = "gemma4" if "<|think|>" in prompt else "gemma4-no-thinking"
    return [f"RENDERER {renderer}", f"PARSER {parser}"]


@dataclass(frozen=True)
class OllamaServer:
    """This asks a running Ollama what it makes of a chat."""

    server: Server

    def takes_tools(self) -> bool:
        """Returns whether the server accepts tools. It does where it uses another template than the Modelfile's."""
        return "tools" in self.server.ask("/api/show", {"model": _NAME}).get("capabilities", ())

    def text(self, request: Request) -> str:
        """Returns the text that the server would give the model for a request."""
        return str(self._chat(request, _debug_render_only=True)["_debug_info"]["rendered_template"])

    def tokens(self, text: str) -> list[int] | None:
        """Returns the tokens of `text` without BOS, and then any that the model adds. None if it shows no tokens."""
        tokens: list[int] | None = self._generate(text, 1, template="{{ .Prompt }}").get("context")
        return tokens

    def continuation(self, text: str, max_tokens: int) -> str:
        """Returns the model's greedy continuation of `text`, unparsed."""
        return str(self._generate(text, max_tokens, raw=True)["response"])

    def answer(self, request: Request, max_tokens: int) -> Answer:
        """Returns the greedy answer, as a client gets it."""
        reply = self._chat(request, options={"temperature": 0, "num_predict": max_tokens})
        message = reply["message"]
        has_stopped = reply.get("done_reason") == "stop"
        return Answer(message["content"], message.get("thinking", ""), has_stopped, reply.get("prompt_eval_count", 0))

    def _chat(self, request: Request, **more: Any) -> Any:
        return self.server.ask("/api/chat", {"model": _NAME, "stream": False, **request.for_ollama(), **more})

    def _generate(self, text: str, max_tokens: int, **more: Any) -> Any:
        body = {"model": _NAME, "prompt": text, "stream": False, "think": False, **more}
        return self.server.ask("/api/generate", body | {"options": {"temperature": 0, "num_predict": max_tokens}})


def find_ollama() -> str | None:
    """Returns the path of the ollama program, or None if it is not on PATH."""
    return shutil.which("ollama")


@contextmanager
def serve(program: str, modelfile_path: Path, work: Path) -> Iterator[OllamaServer]:
    """Runs Ollama with this Modelfile's model, until the context ends.

    Its port and its store of models are apart from the user's Ollama, and it uses no network.
    """
    port = free_port()
    private = {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(work)}
    private["OLLAMA_MODELS"] = str(work / "ollama")
    with serving(Server("Ollama", port), [program, "serve"], "/api/version", work, private) as server:
        run_tool("ollama create", [program, "create", _NAME, "-f", modelfile_path], work, SKIP_CHECK, private)
        yield OllamaServer(server)
