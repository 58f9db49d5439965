"""Telling a broken tool from a model that gives it bad arguments."""

import functools
import json
import os

import pytest

from ftcli.errors import SharedError
from ftcli.rewards.blame import Blame, blame_for
from ftcli.rewards.tool_health import ToolHealth
from ftcli.rewards.toolbox import Attempt, Failure

BODIES = {
    "return undefined(x)": Blame.TOOL,
    "print(x); import not_installed": Blame.TOOL,
    "return str(x) + json.laods(x)": Blame.TOOL,
    "return x + os.environ['NO_SUCH_VARIABLE']": Blame.TOOL,
    "raise ConnectionRefusedError(x)": Blame.TOOL,
    "key = {}['key']; return key + x": Blame.TOOL,
    "raise RuntimeError('Not set up.')": Blame.TOOL,
    "return {}[x]": Blame.UNKNOWN,
    "return [][len(x)]": Blame.UNKNOWN,
    "if x != 'right': raise ValueError('Wrong.')": Blame.UNKNOWN,
    "return eval(x)": Blame.UNKNOWN,
    "return __import__(x)": Blame.UNKNOWN,
    "return os.environ[x]": Blame.UNKNOWN,
    "return [int(x) for _ in 'a']": Blame.UNKNOWN,
    "return int('{x}'.format(**locals()))": Blame.UNKNOWN,
    "if x == 'add': result = 1\n    return result": Blame.UNKNOWN,
    "last = '0'\n    for _ in 'ab':\n        int(last)\n        last = x": Blame.UNKNOWN,
}


def blame_of(function, **arguments):
    with pytest.raises(Exception) as raised:
        function(**arguments)
    return blame_for(raised.value, function, arguments)


@pytest.mark.parametrize("body", BODIES)
def test_a_tool_is_blamed_only_if_other_arguments_would_not_help(body):
    module = {"json": json, "os": os}
    exec(f"def tool(x):\n    {body}", module)
    tool = module["tool"]
    assert blame_of(tool, x="guess") == blame_of(functools.cache(tool), x="guess") == BODIES[body]
    assert blame_of(tool, y="guess") == Blame.MODEL


def test_a_method_may_fail_for_what_the_model_did_before():
    class Editor:
        def write(self, text):
            self.draft = text

        def submit(self):
            return self.draft

        def read(self):
            return self.misspelt

    assert (blame_of(Editor().submit), blame_of(Editor().read)) == (Blame.UNKNOWN, Blame.TOOL)


def batch(worked=0, **failed):
    failures = [Failure(Blame[name.upper()], f"By {name}.") for name, count in failed.items() for _ in range(count)]
    return [Attempt("other", None), *(Attempt("find", failure) for failure in failures + [None] * worked)]


@pytest.mark.parametrize(
    ("batches", "warns", "is_in_summary", "stops"),
    [
        ([batch(tool=7)] * 3, True, True, True),
        ([batch(tool=7, model=50)] * 3, True, True, True),
        ([batch(worked=1), *[batch(tool=7)] * 3], True, True, True),
        ([batch(tool=99)] * 2, True, True, False),
        ([batch(tool=1)], True, True, False),
        ([batch(unknown=50, model=50)] * 9, True, True, False),
        ([batch(unknown=50, tool=7)] * 9, True, True, False),
        ([batch(unknown=3)], False, True, False),
        ([batch(unknown=50), batch(worked=1)], True, False, False),
        ([batch(tool=50, worked=1)] * 9 + [batch(tool=1)], False, False, False),
    ],
)
def test_what_follows_from_a_tools_failures(batches, warns, is_in_summary, stops):
    warnings = []
    health = ToolHealth(warnings.append)
    for attempts in batches:
        health.require_working_tools()
        health.record(attempts)
    assert (len(warnings), len(health.failing_tools())) == (warns, is_in_summary)
    if stops:
        with pytest.raises(SharedError, match=r"The tool find failed on each of its last \d+ calls. By tool."):
            health.require_working_tools()
    else:
        health.require_working_tools()
