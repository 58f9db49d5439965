"""Defines `ftcli plan`: its arguments, and the plan as text."""

import shlex
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ftcli import api
from ftcli.cli.common import AsJson, Debug, Overrides, guarded, out, print_json, say
from ftcli.cli.progress import display

Gpu = Annotated[
    str | None, typer.Option(metavar="NAME", help="Plan for this GPU, such as h100, a100, l40s or rtx4090.")
]
Planned = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE|MODEL", help="What to plan for: a recipe, a run folder, or a model's folder or Hub id."
    ),
]
GpuMemory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The memory of a GPU that --gpu does not know, such as 96GB.")
]
Teraflops = Annotated[float | None, typer.Option(help="The dense bf16 TFLOP/s of a GPU that --gpu does not know.")]
Gpus = Annotated[int, typer.Option(help="Plan for this many GPUs in total, across all machines.")]
Price = Annotated[float | None, typer.Option(help="Estimate the cost from this price per GPU-hour.")]
Length = Annotated[
    int | None,
    typer.Option(
        metavar="TOKENS", help="Assume rows of this many tokens, and read only the model's config instead of the data."
    ),
]
HostMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The CPU memory of each machine, such as 512GB. Offloading must fit in it."),
]


def plan(
    planned: Planned,
    overrides: Overrides = None,
    gpu: Gpu = None,
    gpus: Gpus = 1,
    gpu_memory: GpuMemory = None,
    teraflops: Teraflops = None,
    price: Price = None,
    length: Length = None,
    host_memory: HostMemory = None,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Estimate a run's memory, time and cost on GPUs that you name, and find engine settings that fit them."""
    with guarded(as_json, debug):
        with display() as observer:
            facts = api.plan(
                planned,
                overrides or (),
                gpu=gpu,
                gpus=gpus,
                gpu_memory=gpu_memory,
                teraflops=teraflops,
                price=price,
                length=length,
                host_memory=host_memory,
                observer=observer,
            )
        if as_json:
            print_json(facts)
            return
        for line in _lines(facts, has_price=price is not None, knows_host=host_memory is not None):
            say(out, line)


def _lines(facts: dict[str, Any], has_price: bool, knows_host: bool) -> Iterator[str]:
    from ftcli.memory.advice import described

    yield f"Estimates for {facts['memory']['devices']} x {facts['gpu']}. They are computed, not measured."
    if facts["assumed"]:
        yield f"They are for {facts['assumed']}. --length and overrides, such as adapter=null, change that."
    if facts["is_sample"]:
        yield "They are based on the stream's first rows. Later rows may be as long as the length limit allows."
    for option in facts["too_large"]:
        yield f"Too large or too tight: {_named(option['overrides'])} ({option['total'] / 1e9:,.1f} GB)"
    if not facts["fits"]:
        yield facts["advice"]
        return
    host = facts["memory"]["host"]
    condition = ""
    if host and not knows_host:
        condition = f" if each machine has {host / 1e9:,.1f} GB of CPU memory to spare"
    yield f"Fits{condition}: {_named(facts['overrides'])}"
    yield described(facts["memory"])
    if not facts["teraflops"]:
        yield "Give --teraflops for the time and cost."
        return
    if not facts["step_seconds"]:
        yield "Time and cost are not estimated for a trainer that samples, nor for fp32 or fp8."
        return
    offloading = f", of which offloading takes {_between(facts['offload_seconds'])}" if host else ""
    yield f"Time: {_between(facts['step_seconds'])} seconds a step{offloading}"
    if not facts["hours"]:
        unknown = "time and cost" if has_price else "time"
        yield f"Set trainer.max_steps for the whole run's {unknown}."
        return
    hours = facts["hours"]
    if max(hours) >= 1:
        duration = f"{_between(hours)} hours"
    elif 60 * max(hours) >= 1:
        duration = f"{_between([60 * bound for bound in hours])} minutes"
    else:
        duration = "under a minute"
    yield f"The run's {facts['steps']:,} steps: {duration}, without loading, evaluating and saving"
    if facts["cost"]:
        yield f"Cost: {_between(facts['cost']) if max(facts['cost']) >= 0.01 else 'under 0.01'}"


def _named(overrides: list[str]) -> str:
    return shlex.join(overrides) or "the recipe as given"


def _between(bounds: list[float]) -> str:
    """Returns a range as "low to high", in two significant digits, since no more are known."""
    return " to ".join(f"{float(f'{bound:.2g}'):,g}" for bound in bounds)
