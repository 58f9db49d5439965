"""Tools and environments in their own processes: what goes back to the model, and what ends a run."""

import os
import time

import psutil
import pytest

from ftcli.errors import InputError, RunError
from ftcli.recipe.trainers import AgentOptions
from ftcli.rewards import toolbox
from ftcli.rewards.toolbox import Session, Toolbox

CODE = """
import asyncio, os, random, signal, threading, time
from pathlib import Path

def act(how: str) -> str:
    '''Does something.

    Args:
        how: What to do.
    '''
    print("this is not for the pipe")
    if how == "deaf":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    while how in ("loop", "deaf"):
        try:
            time.sleep(1)
        except Exception:
            pass
    if how.startswith("/"):  # it waits for three others
        Path(how, str(os.getpid())).touch()
        while len(os.listdir(how)) < 4:
            time.sleep(0.01)
        return "met"
    return {"crash": lambda: os._exit(3), "exit": exit, "pid": os.getpid, "odd": lambda: "a\\ud800"}[how]()

RNG = random.Random()

class Odd(Exception):  # it can be pickled, and not read back
    def __init__(self, a, b):
        super().__init__(a)

class Counter:
    made = 0
    def __init__(self):
        Counter.made += 1
        self.lock, self.odd = threading.Lock(), Odd(1, 2)
    def reset(self, start):
        self.count = int(start)
        return f"{Counter.made} {random.random()} {RNG.random()}"
    async def add(self, n: int) -> int:
        '''Adds.

        Args:
            n: How much.
        '''
        await asyncio.sleep(60 if n < 0 else 0)
        self.count += n
        return self.count
    async def get_reward(self):
        return self.count or float("nan")
    def get_user_reply(self, text):
        return text.upper() or None
    def _private(self):
        pass

class Unset:
    pass

def bare(x):
    pass
"""
KNOWN = ["act", "add"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tools") / "kit.py").write_text(CODE)
    return path


@pytest.fixture(scope="module")
def box(file):
    with Toolbox(AgentOptions([f"{file}:act"], f"{file}:Counter", 4, 0.8)) as made:
        yield made


def results(session, *calls):
    return [tuple(result) for result in session.call(list(calls), KNOWN).result()]


def test_schemas_come_from_signatures_and_docstrings(box):
    schemas, reward, answers = box.describe()
    assert [one["function"]["name"] for one in schemas] == KNOWN and reward == "Counter" and answers
    assert schemas[1]["function"]["parameters"]["properties"] == {"n": {"type": "integer", "description": "How much."}}


def test_each_rollout_has_its_own_instance_which_is_reset_and_not_made_again(box):
    first, second, third = (Session(box, "row") for _ in range(3))
    said = [one.reset({"start": start, "unused": 1}, 7).result() for one, start in ((first, 1), (second, 10))]
    assert results(first, ("add", {"n": 2}), ("add", {"n": 3})) == [("3", False), ("6", False)]
    assert [first.reply(text).result() for text in ("hi", "")] == ["HI", None]
    reward, snapshot = first.finish(True, True).result()
    assert (reward, second.finish(True, False).result()) == (6, (10, None))
    assert vars(snapshot.restored()) == {"count": 6}
    same, other = (third.reset({"start": 0}, seed).result() for seed in (7, 8))
    assert said == [same, same] and set(same.split()) & set(other.split()) == {"1"}


def test_what_goes_wrong_in_a_call_is_its_result_and_the_environment_lives_on(box):
    (session := Session(box, "row")).reset({"start": 1}, 0).result()
    calls = [("act", {"how": how}) for how in ("nothing", "loop", "exit")]
    calls += [("add", {"n": -1}), ("add", {"m": 1}), ("_private", {}), ("reset", {"start": 5})]
    expected = [
        "KeyError",
        "within 0.8 seconds",
        "SystemExit",
        "within 0.8",
        "unexpected keyword",
        "no tool",
        "no tool",
    ]
    for (text, has_failed), words in zip(results(session, *calls), expected, strict=True):
        assert has_failed and text.startswith("{'error': ") and words in text
    assert results(session, ("add", {"n": 1}), ("act", {"how": "odd"})) == [("2", False), ("a?", False)]


@pytest.mark.parametrize(("how", "words"), [("crash", "crashed"), ("deaf", "No result within")])
def test_a_process_that_crashes_or_cannot_be_interrupted_takes_only_its_own_rollout(box, how, words, monkeypatch):
    monkeypatch.setattr(toolbox, "GRACE", 0.1)
    plain, lost, other = (Session(box, "row") for _ in range(3))
    for session in (lost, other):
        session.reset({"start": 1}, 0).result()
    for session in (plain, lost):
        (failed, _), (_, then_failed) = results(session, ("act", {"how": how}), ("act", {"how": "pid"}))
        assert words in failed and then_failed == session.is_lost == (session is lost)
    assert results(other, ("add", {"n": 1})) == [("2", False)]


def test_calls_run_at_once_in_other_processes_which_end_with_the_toolbox(file, tmp_path):
    with Toolbox(AgentOptions([f"{file}:act"], None, 4, 30)) as box:
        calls = [Session(box, "row").call([("act", {"how": str(tmp_path)})], KNOWN) for _ in range(4)]
        assert [call.result()[0].text for call in calls] == ["met"] * 4
        processes = [psutil.Process(int(pid)) for pid in os.listdir(tmp_path)]
    deadline = time.monotonic() + 10
    while left := [one for one in processes if psutil.pid_exists(one.pid) and is_at_work(one)]:
        assert time.monotonic() < deadline, left


def is_at_work(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_fault_in_what_the_model_does_not_call_names_its_row_and_line(box):
    session = Session(box, "rows.jsonl:4")
    with pytest.raises(RunError, match=r"On rows.jsonl:4, the environment's reset raised ValueError at kit.py:\d+"):
        session.reset({"start": "x"}, 0).result()
    session.reset({"start": 0}, 0).result()
    with pytest.raises(RunError, match=r"get_reward raised ValueError: it returned nan"):
        session.finish(True, False).result()


@pytest.mark.parametrize(
    ("tools", "environment", "words"),
    [
        (["gone"], None, "kit.py:gone raised AttributeError"),
        (["bare"], None, "bare because it has no docstring"),
        (["act", "act"], None, "two tools are named act"),
        ([], "Unset", "Unset has no reset"),
    ],
)
@pytest.mark.slow_after(2)
def test_files_that_cannot_serve_are_refused(file, tools, environment, words):
    options = AgentOptions([f"{file}:{name}" for name in tools], environment and f"{file}:{environment}", 4, 1)
    with pytest.raises(InputError, match=words), Toolbox(options) as box:
        box.describe()
