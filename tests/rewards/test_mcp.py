"""Tools of MCP servers, which are written with the official SDK and run as processes of their own."""

import json
import shutil
import sys
import time

import agents
import psutil
import pytest
from conftest import ftcli

from ftcli.errors import InputError
from ftcli.processes import free_port, started
from ftcli.recipe.agents import AgentOptions, McpServer
from ftcli.rewards.toolbox import Session, Toolbox
from tests.trainers.test_agent_runs import say  # noqa: F401
from tests.trainers.test_sampling_runs import samples

SERVER = """
import os, sys, time
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server, seen = MCPServer("shelf"), []


@server.tool()
def at(i: int) -> str:
    "Reads."
    seen.append(i)
    if i == 1:
        raise ToolError("No such place.")
    if i == 2:
        os._exit(1)
    time.sleep(3 * (i == 3))
    return f"{len(seen)} {os.getpid()}"


@server.tool()
def other() -> str:
    return ""


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
"""
pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    return [sys.executable, str(tmp_path / "server.py")]


def toolbox(**server):
    return Toolbox(AgentOptions([], None, 4, 1, (McpServer(**server),)))


def call(session, i):
    return session.call([("at", {"i": i})], ["at"], (0,)).result()[0]


@pytest.mark.parametrize(("shared", "counts"), [(False, ["1", "2", "1"]), (True, ["1", "2", "3"])])
def test_a_rollout_has_a_server_to_itself_unless_it_is_shared_and_none_outlives_the_run(command, shared, counts):
    with toolbox(command=command, shared=shared, only=["at"]) as box:
        (schema,) = box.describe().schemas
        assert schema["function"]["parameters"]["required"] == ["i"] and schema["function"]["description"] == "Reads."
        first, second = Session(box, "a"), Session(box, "b")
        found, pids = zip(*(call(session, 0).text.split() for session in (first, first, second)), strict=True)
        first.finish(False, False).result()
        assert list(found) == counts and psutil.pid_exists(int(pids[0])) == shared
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_an_error_a_crash_and_a_hang_go_to_the_model_and_the_next_call_works(command):
    with toolbox(command=command) as box:
        session = Session(box, "a")
        results = [call(session, i) for i in (1, "x", 2, 0, 3)]
    assert [result.has_failed for result in results] == [True, True, True, False, True]
    assert [result.attempt.failure.blame.name for result in results if result.has_failed] == ["UNKNOWN"] * 2 + [
        "TOOL"
    ] * 2
    assert "No such place" in results[0].text and "crashed" in results[2].text and "within 1 seconds" in results[4].text


def test_a_server_at_a_url_and_servers_that_cannot_be_used(command, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}/mcp"
    for server, words in [
        ({"url": url}, "gave no connection"),
        ({"url": url, "api_key_variable": "NO_SUCH_KEY"}, "which is not set"),
        ({"command": [sys.executable, "-c", "exit('No database')"]}, "gave no connection: No database"),
        ({"command": command, "only": ["att"]}, "Did you mean at"),
    ]:
        with pytest.raises(InputError, match=words), toolbox(**server):
            pass
    with started([*command, str(port)], tmp_path, {}) as (process, log):
        while "Uvicorn running" not in log.read_text() and process.poll() is None:
            time.sleep(0.1)
        with toolbox(url=url) as box:
            assert call(Session(box, "a"), 0).text == f"1 {process.pid}"


def test_a_run_mixes_them_with_functions_and_follows_its_project(project, command, say, tmp_path_factory, monkeypatch):  # noqa: F811
    agents.set_up(project)
    (project.folder / "tools.py").write_text('def plain() -> str:\n    "Does nothing."\n')
    del project.recipe["trainer"]["environment"]
    tools = ["tools.py:plain", {"command": [sys.executable, "server.py"], "shared": True}]
    project.recipe["trainer"] |= {"tools": tools, "rewards": ["length"]}
    assert [tool["function"]["name"] for tool in project.report()["tools"]] == ["plain", "at", "other"]
    say(agents.call(0), "Done")
    project.run("train")
    assert sorted(row["messages"][1]["content"].split()[0] for row in samples(project)) == list("123456")
    moved = tmp_path_factory.mktemp("moved") / "project"
    monkeypatch.chdir(moved.parent)
    shutil.move(project.folder, moved)
    (answer,) = json.loads(ftcli("generate", moved / "run", "Hi", "--json").stdout)["answers"]
    assert answer["generated_messages"][1]["content"].startswith("1 ")
