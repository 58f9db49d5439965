"""Defines `ftcli doctor`: its arguments, and the tables that it prints."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from ftcli import api
from ftcli.cli.common import AsJson, Debug, err, guarded, out, print_json, say
from ftcli.results import CheckResult, Diagnosis, Speed

_RecipePath = Annotated[
    Path | None,
    typer.Argument(
        metavar="RECIPE", help="Run the checks on this recipe's device, with its model cut down to a few layers."
    ),
]
_Only = Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Run only this check. You can repeat the flag.")]
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
_TOOLS = {"ftcli": "ftcli", "plain": "transformers + peft"}


def doctor(recipe_path: _RecipePath = None, only: _Only = None, as_json: AsJson = False, debug: Debug = False) -> None:
    """Check that training works on this machine, and measure its speed. The checks need no data and no network."""

    def show(result: CheckResult) -> None:
        detail = result["detail"].replace("\n  ", "\n" + " " * 25)  # further lines align with the first
        text = f"{result['name']:<16} {detail}"
        say(err if as_json else out, text, (f"{result['status']:<8}", _STYLES[result["status"]]))

    with guarded(as_json, debug):
        diagnosis = api.doctor(recipe_path, only=only or (), each=show)
        if as_json:
            print_json(diagnosis)
        else:
            _print_summary(diagnosis)
        raise typer.Exit(0 if diagnosis["passed"] else 1)


def _print_summary(diagnosis: Diagnosis) -> None:
    driver = f", NVIDIA driver {diagnosis['driver']}" if diagnosis["driver"] else ""
    say(out, f"\n{diagnosis['system']}{driver}")
    say(out, ", ".join(f"{name} {version}" for name, version in diagnosis["versions"].items() if version))
    say(out, "Extras: " + ", ".join(f"{name} {version or 'absent'}" for name, version in diagnosis["extras"].items()))
    if diagnosis["speed"]:
        _print_speeds(diagnosis["speed"])
    failed = [result["name"] for result in diagnosis["checks"] if result["status"] == "failed"]
    if failed:
        say(out, f"\nFailed: {', '.join(failed)}.")
    else:
        say(out, "\nNo check failed.")


def _print_speeds(speeds: dict[str, Speed]) -> None:
    first = next(iter(speeds.values()))  # the tools share the model and the machine
    model = f"a random {first['model']} of {first['parameters'] / 1e6:,.0f}M parameters in {first['precision']}"
    say(out, f"\nLoRA on {model}. A large matrix product ran at {first['matrix_rate'] / 1e12:,.2f} TFLOP/s.")
    table = Table("", box=None, pad_edge=False)
    for title in ("tokens/s", "of that rate", "peak GB", "estimate"):
        table.add_column(title, justify="right")
    for tool, speed in speeds.items():
        estimate = f"{speed['estimated_bytes'] / 1e9:.1f}" if speed["estimated_bytes"] else ""
        rates = f"{speed['tokens_per_second']:,.0f}", f"{speed['matrix_share']:.0%}"
        table.add_row(_TOOLS[tool], *rates, f"{speed['peak_bytes'] / 1e9:.1f}", estimate)
    out.print(table)
