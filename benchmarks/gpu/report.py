"""Makes the tables of a results folder, and writes a GPU's tables into the docs."""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import CASES, VARIANTS
from benchmarks.gpu.jobs import PROOFS, TOOLS
from benchmarks.gpu.libraries import PROJECT
from benchmarks.gpu.results import Results
from benchmarks.gpu.scheduler import Result, Status
from benchmarks.gpu.stages import Stage

PAGE = PROJECT / "docs/results/gpu-benchmark.md"
_TABLES = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
_TOOL_NAMES = {"ftcli": "ftcli", **VARIANTS, "unsloth": "Unsloth", "trl": "TRL"}
_KINDS = ("products", "attention", "copies", "other")  # of kernels
_TOLERANCE = 5e-2  # on the first step's loss and gradient norm, as a share of ftcli's


def in_a_line(result: Result) -> str:
    """Returns a job's status with its cause or its speed."""
    if result.status != Status.PASSED:
        return f"{result.status}: {result.cause[:160]}"
    if "step_tokens" in result.figures:
        return f"{result.status}, {_tokens_per_second(result.figures):,.0f} tokens/s"
    return result.status


def disagreements(results: Results) -> list[str]:
    """Returns the jobs whose first step or trained weights differ from ftcli's, so that their speed cannot be compared.

    grpo's tools draw different samples, so they are not held to this.
    """
    found = []
    for case, tool, result in _training_results(results):
        ours = results.jobs.get(f"{case}.ftcli")
        if case == "grpo" or not (ours and "losses" in ours.figures and "losses" in result.figures):
            continue
        firsts = [(result.figures[key][0], ours.figures[key][0]) for key in ("losses", "gradient_norms")]
        is_close = all(abs(theirs - expected) <= _TOLERANCE * expected for theirs, expected in firsts)
        if not is_close or result.figures["trained_parameters"] != ours.figures["trained_parameters"]:
            found.append(f"{case}.{tool}")
    return found


def tables(results: Results) -> str:
    """Returns the results as Markdown."""
    machine = results.machine
    versions = {
        f"{package} {version}": None
        for result in results.jobs.values()
        for package, version in result.figures.get("versions", {}).items()
    }
    parts = [
        f"{machine['device']}, with {machine['memory'] / 1e9:.0f} GB free. A large matrix product ran at "
        f"{machine['matrix_rate'] / 1e12:,.2f} TFLOP/s. Libraries: {', '.join(sorted(versions)) or 'none was timed'}.",
        _table(["Proof", "Result"], [[name, in_a_line(results.jobs[name])] for name in PROOFS if name in results.jobs]),
        _table(
            [
                "Case",
                "Tool",
                "Tokens/s",
                "ftcli's lead",
                "Matrix rate",
                "Peak GB",
                "Estimate",
                "First step, s",
                "Losses",
            ],
            list(_speed_rows(results)),
        ),
        _table(
            ["Case", "Tool", "Kernels", "Busy", *map(str.capitalize, _KINDS), "Set-up"], list(_profile_rows(results))
        ),
        _table(["Case", "A pass of", "Milliseconds", "Chosen"], list(_race_rows(results))),
        "\n".join(_remarks(results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def publish(results: Results) -> None:
    """Prints the tables and writes them to tables.md. Unless they are a rehearsal's, the docs get them too."""
    text = tables(results)
    (results.folder / "tables.md").write_text(text)
    print(f"\n{text}")
    has_figures = any("step_tokens" in result.figures for result in results.jobs.values())
    if has_figures and not results.machine["is_rehearsal"]:
        PAGE.write_text(_TABLES.sub(lambda _: text, PAGE.read_text()))
        print(f"Wrote them to {PAGE}")


def _training_results(results: Results) -> Iterator[tuple[str, str, Result]]:
    for case in CASES:
        for tool in TOOLS:
            if f"{case}.{tool}" in results.jobs:
                yield case, tool, results.jobs[f"{case}.{tool}"]


def _tokens_per_second(figures: dict[str, Any]) -> float:
    return float(figures["step_tokens"] / figures["step_seconds"])


def _speed_rows(results: Results) -> Iterator[list[str]]:
    disagreeing = disagreements(results)
    for case, tool, result in _training_results(results):
        figures = result.figures
        if "step_tokens" not in figures:
            continue
        speed = _tokens_per_second(figures)
        ours = results.jobs.get(f"{case}.ftcli")
        lead = share = estimate = first_step = ""
        if f"{case}.{tool}" in disagreeing:
            lead = "steps differ"
        elif tool != "ftcli" and ours and "step_tokens" in ours.figures and not CASES[case].is_context:
            lead = f"{_tokens_per_second(ours.figures) / speed:.2f}x"
        if "step_operations" in figures and not CASES[case].is_context:  # where attention is most of the work
            share = f"{figures['step_operations'] / figures['step_seconds'] / results.machine['matrix_rate']:.0%}"
        if "estimated_bytes" in figures:
            estimate = f"{figures['estimated_bytes'] / 1e9:.1f}"
        if Stage.FIRST_STEP in result.seconds_to:
            first_step = f"{result.seconds_to[Stage.FIRST_STEP]:.0f}"
        peak = f"{figures['peak_bytes'] / 1e9:.1f}"
        losses = ", ".join(f"{loss:z.3f}" for loss in figures["losses"][:3])
        yield [case, _TOOL_NAMES[tool], f"{speed:,.0f}", lead, share, peak, estimate, first_step, losses]


def _profile_rows(results: Results) -> Iterator[list[str]]:
    for case, tool, result in _training_results(results):
        figures = result.figures
        if "step_tokens" not in figures:
            continue
        cells = [""] * (2 + len(_KINDS))
        seconds = figures.get("profile", {}).get("seconds", {})
        busy = sum(seconds.values())
        if busy:
            cells = [f"{figures['profile']['kernels']:,}", f"{busy / figures['step_seconds']:.0%}"]
            cells += [f"{seconds[kind] / busy:.0%}" for kind in _KINDS]
        yield [case, _TOOL_NAMES[tool], *cells, figures["how"]]


def _race_rows(results: Results) -> Iterator[list[str]]:
    for case, _, result in _training_results(results):
        for label, seconds in result.figures.get("race", {}).items():
            yield [case, label, f"{1000 * seconds:.1f}", "yes" if label == result.figures["winner"] else ""]


def _remarks(results: Results) -> Iterator[str]:
    """Yields a list item for each job that did not pass or that warned, and one for all that did not start."""
    not_started = []
    for name, result in results.jobs.items():
        if result.status == Status.NOT_STARTED:
            not_started.append(name)
        elif result.status != Status.PASSED and name not in PROOFS:
            yield f"- {name}: {in_a_line(result)}"
        for warning in result.figures.get("warnings", ()):
            yield f"- {name} warned: {' '.join(warning.split())}"
    if not_started:
        yield f"- Not started: {', '.join(not_started)}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.report", description=__doc__)
    parser.add_argument("results", type=Path, help="a folder with results.json")
    publish(Results.read(parser.parse_args().results))
