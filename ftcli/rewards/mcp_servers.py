"""Calls the tools of MCP servers, through the official SDK. Any thread may do so.

Each rollout has a session with each server that it uses, so that what a rollout leaves there reaches no other. For a
server that is a command, a session is a process. A `shared` server has one session for all.
"""

import json
import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, ConnectionClosedError, MCPError, RequestTimeoutError, StdioServerParameters, stdio_client
from mcp.client.oauth import BearerAuth
from mcp.types import CallToolResult, TextContent

from ftcli.errors import InputError, did_you_mean, first_line, listing
from ftcli.masking import masked
from ftcli.recipe.agents import McpServer
from ftcli.rewards.blame import Blame

_STARTING_SECONDS = 300  # many servers may be starting at once, or one may be installing itself
Called = tuple[str, tuple[Blame, str] | None]  # the text for the model, and for a failure who is to blame and what for


class _Connection:
    """Holds one session with a server. It connects when it is first used, and again after it has broken."""

    def __init__(self, server: McpServer, portal: BlockingPortal) -> None:
        self._server = server
        self._portal = portal
        self._lock = threading.Lock()
        self._closing = ExitStack()
        self._client: Client | None = None

    def client(self) -> Client:
        """Returns the connected client. Raises a ConnectionError, whose words can follow the server's name."""
        with self._lock:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def _connect(self) -> Client:
        server = self._server
        log = self._closing.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        if server.url:
            token = os.environ[server.api_key_variable] if server.api_key_variable else None
            client = Client(server.url, auth=BearerAuth(token) if token else None)
        else:
            name, *arguments = server.command
            program = StdioServerParameters(command=name, args=arguments, env=dict(os.environ), cwd=server.folder)
            client = Client(stdio_client(program, log))
        client.read_timeout_seconds = _STARTING_SECONDS
        try:
            return self._closing.enter_context(self._portal.wrap_async_context_manager(client))
        except Exception as error:
            log.seek(0)
            last_words = log.read().strip().rpartition("\n")[2][:300]
            self._closing.close()
            raise ConnectionError(f"gave no connection: {last_words or _cause(error)}") from error

    def close(self) -> None:
        """Ends the session, and any process of it."""
        with self._lock, suppress(Exception):  # a session that has broken raises its failure again
            self._client = None
            self._closing.close()


class McpServers:
    """Knows the tools of the recipe's MCP servers, and holds the sessions with them."""

    def __init__(self, servers: Sequence[McpServer], closing: ExitStack) -> None:
        """Asks each server for its tools. All sessions end with `closing`."""
        self.schemas: list[dict[str, Any]] = []
        self._servers = servers
        self._server_of: dict[str, int] = {}  # by tool
        self._portal = closing.enter_context(start_blocking_portal())
        self._connections: dict[tuple[object, int], _Connection] = {}  # by their owners and servers. None owns shared
        closing.callback(self._close_all)
        for number, server in enumerate(servers):
            for tool in self._tools_of(number, server):
                self._server_of[tool.name] = number
                function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
                self.schemas.append({"type": "function", "function": function})
        self.end_sessions(self)

    def __contains__(self, tool: str) -> bool:
        return tool in self._server_of

    def _tools_of(self, number: int, server: McpServer) -> list[Any]:
        name = f"trainer.tools: the MCP server {masked(server.url or ' '.join(server.command))}"
        if server.api_key_variable and not os.environ.get(server.api_key_variable):
            raise InputError(
                f"{name} needs the environment variable {server.api_key_variable}, which is not set.\n  "
                "Set it to the server's API key."
            )
        try:
            client = self._connection(self, number).client()
            pages = [self._portal.call(client.list_tools)]
            while pages[-1].next_cursor:
                pages.append(self._portal.call(partial(client.list_tools, cursor=pages[-1].next_cursor)))
        except (ConnectionError, MCPError) as error:
            cause = error if isinstance(error, ConnectionError) else f"listed no tools: {first_line(error)}"
            raise InputError(f"{name} {cause}\n  Check that it runs by itself.") from error
        tools = {tool.name: tool for page in pages for tool in page.tools}
        for wanted in server.only:
            if wanted not in tools:
                fix = did_you_mean(wanted, tools) or f"It has {listing(list(tools))}."
                raise InputError(f"{name} has no tool {wanted}.\n  {fix}")
        if not tools:
            raise InputError(f"{name} has no tools.\n  Remove it.")
        return [tools[name] for name in server.only or tools]

    def call(self, owner: object, tool: str, arguments: dict[str, Any], seconds: float) -> Called:
        """Calls a tool in the owner's session with its server."""
        connection = self._connection(owner, self._server_of[tool])
        try:
            result = self._portal.call(connection.client().call_tool, tool, arguments, seconds)
        except RequestTimeoutError:
            return f"No result within {seconds:g} seconds.", (Blame.TOOL, f"gave no answer in {seconds:g} seconds.")
        except Exception as error:
            if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
                return first_line(error), (Blame.UNKNOWN, f"refused the call: {first_line(error)}")
            connection.close()
            return "The tool crashed.", (Blame.TOOL, f"lost its server: {_cause(error)}")
        text = _text_of(result)
        return text, (Blame.UNKNOWN, f"gave an error: {text[:300]}") if result.is_error else None

    def end_sessions(self, owner: object) -> None:
        """Ends the owner's sessions, but not those that are shared."""
        for number in range(len(self._servers)):
            connection = self._connections.pop((owner, number), None)
            if connection:
                connection.close()

    def _connection(self, owner: object, number: int) -> _Connection:
        server = self._servers[number]
        key = (None if server.shared else owner), number
        return self._connections.setdefault(key, _Connection(server, self._portal))

    def _close_all(self) -> None:
        for connection in list(self._connections.values()):
            connection.close()


def _text_of(result: CallToolResult) -> str:
    """Returns a result's text. A part that is not text is only named."""
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    texts = []
    for part in result.content:
        embedded = getattr(getattr(part, "resource", None), "text", None)
        texts.append(part.text if isinstance(part, TextContent) else embedded or f"[{part.type}]")
    return "\n".join(texts)


def _cause(error: BaseException) -> str:
    """Returns the first line of an exception, or of the first exception in a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error)
