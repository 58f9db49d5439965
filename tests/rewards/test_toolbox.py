"""Tools and environments in their own processes: what goes back to the model, and what ends a run."""

import os
import re
import time

import psutil
import pytest

from ftcli import worker
from ftcli.errors import InputError, RunError
from ftcli.recipe.agents import AgentOptions
from ftcli.rewards.blame import Blame
from ftcli.rewards.toolbox import Session, Toolbox

CODE = """
import asyncio, os, random, signal, subprocess, tempfile, threading, time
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
    SEEN.append(how)
    if how == "seen":
        return f"{len(SEEN)} {Counter.made}"
    if how == "dice":
        return f"{random.random()} {RNG.random()}"
    if how == "long":
        return "x" * 10**6
    return {"crash": lambda: os._exit(3), "exit": exit, "pid": os.getpid, "odd": lambda: "a\\ud800"}[how]()

RNG = random.Random()
SEEN = []

class Odd(Exception):  # it can be pickled, and not read back
    def __init__(self, a, b):
        super().__init__(a)

class Counter:
    made = 0
    def __init__(self):
        Counter.made += 1
        self.lock, self.odd = threading.Lock(), Odd(1, 2)
        self.rng = random.Random(0)
    def reset(self, start):
        self.count = int(start)
        SEEN.append(start)
        return f"{Counter.made * len(SEEN)} {random.random()} {RNG.random()} {self.rng.random()}"
    async def add(self, n: int) -> int:
        '''Adds.

        Args:
            n: How much.
        '''
        if n > 99:
            act("crash" if n == 100 else "deaf")
        await asyncio.sleep(60 if n < 0 else 0)
        self.count += n
        return self.count
    async def get_reward(self):
        return self.count or float("nan")
    def get_user_reply(self, text):
        return text.upper() or None
    def _private(self):
        pass

class Untidy:
    def reset(self):
        self.folder = tempfile.TemporaryDirectory()
        return f"{subprocess.Popen(['sleep', '60']).pid} {self.folder.name}"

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


def results(session, *calls, seed=0):
    return [(result.text, result.has_failed) for result in session.call(list(calls), KNOWN, (seed,)).result()]


def test_schemas_come_from_signatures_and_docstrings(box):
    schemas, reward, answers, _ = box.describe()
    assert [one["function"]["name"] for one in schemas] == KNOWN and reward == "Counter" and answers
    assert schemas[1]["function"]["parameters"]["properties"] == {"n": {"type": "integer", "description": "How much."}}


def test_each_rollout_has_a_new_instance_in_a_freshly_loaded_module(box):
    first, second = (Session(box, "row") for _ in range(2))
    said = [one.reset({"start": start, "unused": 1}, 7).result() for one, start in ((first, 1), (second, 10))]
    assert results(first, ("add", {"n": 2}), ("add", {"n": 3})) == [("3", False), ("6", False)]
    assert [first.reply(text).result() for text in ("hi", "")] == ["HI", None]
    reward, snapshot = first.finish(True, True).result()
    assert (reward, second.finish(True, False).result()) == (6, (10, None))
    assert vars(snapshot.restored()).keys() == {"count", "rng"} and snapshot.restored().count == 6
    same, other = (Session(box, "row").reset({"start": 0}, seed).result() for seed in (7, 8))
    assert said == [same, same] and set(same.split()) & set(other.split()) == {"1"}


def test_a_plain_tool_starts_from_the_loaded_module_with_a_seed_for_each_call(box):
    alone, beside_environment = Session(box, "row"), Session(box, "row")
    beside_environment.reset({"start": 1}, 0).result()
    for session in (alone, beside_environment):
        assert results(session, *[("act", {"how": "seen"})] * 2) == [("1 0", False)] * 2
    first, again, other = (results(alone, *[("act", {"how": "dice"})] * 2, seed=seed) for seed in (1, 1, 2))
    assert first == again and len({number for text, _ in first + other for number in text.split()}) == 8


def test_what_an_environment_started_ends_with_its_rollout(file):
    with Toolbox(AgentOptions([], f"{file}:Untidy", 4, 30)) as box:
        session = Session(box, "row")
        pid, folder = session.reset({}, 0).result().split()
        started = psutil.Process(int(pid))
        session.finish(False, False).result()
        assert not os.path.exists(folder)
        deadline = time.monotonic() + 10
        while is_at_work(started):
            assert time.monotonic() < deadline
            box.fork().close()  # the worker tidies up before each fork


def test_every_text_is_cut_in_the_tools_process(box):
    session = Session(box, "row")
    session.max_characters = 12
    observation = session.reset({"start": 1}, 0).result()
    assert len(observation) == 18 and observation.endswith(" [...]")
    assert [session.reply("a" * size).result() for size in (12, 13)] == ["A" * 12, "A" * 12 + " [...]"]
    assert results(session, ("act", {"how": "long"}), ("act", {"how": "y" * 99})) == [
        ("x" * 12 + " [...]", False),
        (str({"error": "KeyError: 'y [...]"}), True),
    ]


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
    given = session.call(calls, KNOWN, (0,)).result()
    for (text, has_failed, _), words in zip(given, expected, strict=True):
        assert has_failed and text.startswith("{'error': ") and words in text
    failures = [result.attempt.failure for result in given if result.attempt]
    assert [failure.blame for failure in failures] == [
        Blame.UNKNOWN,
        Blame.TOOL,
        Blame.UNKNOWN,
        Blame.TOOL,
        Blame.MODEL,
    ]
    assert re.fullmatch(r'On row, given {"how": "loop"}, .* stopped at kit.py:\d+\.', failures[1].description)
    assert results(session, ("add", {"n": 1}), ("act", {"how": "odd"})) == [("2", False), ("a?", False)]


@pytest.mark.parametrize(("how", "n", "words"), [("crash", 100, "crashed"), ("deaf", 101, "No result within")])
def test_a_process_that_crashes_or_cannot_be_interrupted_takes_only_its_own_rollout(box, how, n, words, monkeypatch):
    monkeypatch.setattr(worker, "GRACE", 0.1)
    lost, other = (Session(box, "row") for _ in range(2))
    for session in (lost, other):
        session.reset({"start": 1}, 0).result()
    in_method = lost.call([("add", {"n": n}), ("add", {"n": 1})], KNOWN, (0,))
    (failed, _), after = results(other, ("act", {"how": how}), ("add", {"n": 1}))
    assert words in failed and after == ("2", False) and not other.is_lost
    failed, after = in_method.result()
    assert words in failed.text and failed.attempt.failure.blame == Blame.TOOL
    assert "has ended" in after.text and after.attempt is None and lost.is_lost


def test_calls_run_at_once_in_other_processes_which_end_with_the_toolbox(file, tmp_path):
    with Toolbox(AgentOptions([f"{file}:act"], None, 4, 30)) as box:
        calls = [Session(box, "row").call([("act", {"how": str(tmp_path)})], KNOWN, (0,)) for _ in range(4)]
        assert [call.result()[0].text for call in calls] == ["met"] * 4
        idle = box.fork()
        processes = [psutil.Process(idle.pid), psutil.Process(idle.pid).parent()]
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
        (["gone"], None, "kit.py defines no gone"),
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
