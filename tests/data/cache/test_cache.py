"""The token cache: never stale, never half-built, built once, and the same on any number of cores."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from conftest import ROWS
from toys import CHATML, save_model, tiny_model, toy_tokenizer

from ftcli.build.data import prepare
from ftcli.data import workers
from ftcli.data.cache import store, tokenising
from ftcli.disk import cache
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FTCLI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cached(project, *overrides):
    return project.report(*overrides)["train"]["sources"][0]["cached"]


def cold(project, *overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FTCLI_CACHE", str(project.folder / f"cold-{time.time_ns()}"))
        return project.dump(*overrides)


def edit(path, old, new):
    """Keeps the size and the time."""
    before, text = path.stat(), path.read_text()
    assert old in text and len(old) == len(new)
    path.write_text(text.replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_dry_run_fills_the_cache_for_training(project, monkeypatch):
    assert [cached(project), cached(project, "trainer.seed=3", "data.eval=2", "data.train.weight=2")] == [False, True]
    monkeypatch.setattr(tokenising.Tokeniser, "_build", None)
    project.run("train")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("rows.jsonl", "parcel", "parcal"),
        ("base/tokenizer.json", '"use_regex": true', '"use_regex":false'),
        ("base/chat_template.jinja", "m.role }}\n", "m.role }}:"),
        ("base/generation_config.json", "3,", "2,"),
        ("base/config.json", '"max_position_embeddings": 512', '"max_position_embeddings":  22'),
    ],
)
def test_one_changed_byte_gives_what_a_cold_run_gives(project, name, old, new):
    template = CHATML.replace("<|im_end|>", "<|im_end|></s>") if "generation" in name else CHATML
    project.recipe["base_model"] = str(
        save_model(tiny_model(), project.folder / "base", toy_tokenizer(template=template))
    )
    project.write_rows([*ROWS, {"text": "a  parcel's", "category": "one  two"}])
    before = project.dump()
    edit(project.folder / name, old, new)
    assert not cached(project)
    assert project.dump() == cold(project)
    assert project.dump() != before or "tokenizer" in name


@pytest.mark.parametrize(
    "override",
    [
        "data.system=Hello",
        "data.completion={category}!",
        "data.train.limit=3",
        "preprocessing.train_on=everything",
        "preprocessing.chat_template=none",
        "preprocessing.new_special_tokens=[parcel]",
        "preprocessing.chat_template_args.bos_token=Hi",
    ],
)
def test_an_option_is_part_of_the_key(project, override):
    assert project.dump() != project.dump(override) == cold(project, override)


def test_other_code_or_another_date_is_another_key(project, monkeypatch):
    (project.folder / "dated.jinja").write_text("{{ strftime_now('%f') }}" + CHATML)
    assert [cached(project, "preprocessing.chat_template=dated.jinja") for _ in range(2)] == [False, False]
    cached(project)
    monkeypatch.setattr(tokenising, "_code_version", lambda: ["next"])
    assert not cached(project)


@pytest.mark.parametrize("name", ["ids", "summary.json"])
def test_a_damaged_entry_is_built_again(project, folder, name):
    before = project.dump()
    os.truncate(next(folder.glob(f"tokens-*/{name}")), 8)
    assert project.dump() == before


def test_a_file_that_changes_while_it_is_read_or_a_full_disk_leaves_no_entry(project, folder, monkeypatch):
    add = store.Writer.add
    monkeypatch.setattr(store.Writer, "add", lambda *given: (add(*given), project.write_rows(ROWS[:3])))
    assert "changed while it was read" in project.run("preprocess", status=1).stderr
    monkeypatch.setattr(store.Writer, "add", lambda *_: open("/dev/full", "wb", 0).write(b"0"))  # noqa: SIM115
    assert "FTCLI_CACHE" in project.run("preprocess", status=1).stderr
    assert not list(folder.glob("tokens-*"))


def test_entries_that_have_long_gone_unused_are_removed(project, folder):
    cached(project)
    (old,) = folder.glob("tokens-*")
    (folder / "mine").mkdir()
    for path in (old, folder / "mine"):
        os.utime(path, (0, time.time() - (cache.KEPT_DAYS + 1) * 86400))
    cached(project, "data.system=Hello")
    assert not old.exists() and (folder / "mine").exists()


def test_commands_that_start_together_build_once(project, monkeypatch):
    recipe, build, builds, results = load_recipe(Path(project.save())), tokenising.Tokeniser._build, [], []
    monkeypatch.setattr(tokenising.Tokeniser, "_build", lambda *given: (builds.append(time.sleep(1)), build(*given)))
    threads = [threading.Thread(target=lambda: results.append(prepare(recipe, Observer())[1])) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(builds) == 1 and len(results) == 3 and len({result.train.digest() for result in results}) == 1


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.slow
def test_workers_give_one_processs_result(project, monkeypatch, platform):
    project.write_rows([*ROWS * 3, {"text": "Hi"}, {"text": "Hi", "category": ""}, *ROWS * 3])
    expected = project.report("data.on_error=skip"), project.dump("data.on_error=skip")
    monkeypatch.setenv("FTCLI_CACHE", str(project.folder / "other"))
    monkeypatch.setattr(tokenising, "BLOCK_ROWS", 1)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(workers, "sys", SimpleNamespace(platform=platform))
    assert (project.report("data.on_error=skip"), project.dump("data.on_error=skip")) == expected


@pytest.mark.skipif(workers.cores() < 2, reason="there are no workers on one core")
@pytest.mark.slow
def test_a_killed_build_leaves_no_process_and_no_entry(project, folder):
    project.write_rows(ROWS * 3000)
    process = psutil.Popen([sys.executable, "-m", "ftcli", "preprocess", project.save()], stdout=subprocess.DEVNULL)
    while process.poll() is None and not any(path.stat().st_size for path in folder.glob("*.partial/ids")):
        time.sleep(0.01)
    children = process.children()
    process.send_signal(signal.SIGKILL)
    process.wait()
    deadline = time.monotonic() + 10
    while any(map(is_alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert children and not any(map(is_alive, children))
    train = project.report()["train"]
    assert (train["used"], train["sources"][0]["cached"]) == (len(ROWS) * 3000, False)
    assert not list(folder.glob("*.partial"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
