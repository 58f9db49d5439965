"""Runs `ftcli plan`, which estimates a recipe's memory, time and cost on GPUs that are not here."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ftcli.build.data import DataSummary, prepare
from ftcli.build.run_models import frozen_head
from ftcli.commands.any_model import is_run, weights_of
from ftcli.commands.given import ModelLike, is_recipe, is_url, recipe_of
from ftcli.errors import InputError
from ftcli.memory.advice import advice
from ftcli.memory.device import Devices
from ftcli.memory.gpus import Gpu, gpu_named, offload_seconds, step_seconds
from ftcli.memory.plan import Plan, Subject, plan_memory
from ftcli.memory.workload import steps_of_length
from ftcli.model.base import config_alone
from ftcli.model.heads import head_for
from ftcli.model.positions import context_length
from ftcli.model.precision import precision_for
from ftcli.observer import Observer
from ftcli.optim.rate_race import MOST_EXTRA
from ftcli.recipe.data import Task
from ftcli.recipe.models import Lora
from ftcli.recipe.requirements import group_conflicts
from ftcli.recipe.schema import Fsdp, Recipe
from ftcli.recipe.trainers import Precision
from ftcli.recipe.values import is_size, size_in_bytes
from ftcli.runs.folder import RECIPE, open_run

_GPUS_OF_A_MACHINE = 8
_USUAL_LENGTH = 2048  # tokens in a row, for a model without a recipe
_LONGEST_ROW = 1 << 24  # tokens, for a model whose config states no context
_OF_ANY_ENGINE = {"device", "device_memory", "attention", "compile"}


class Request(NamedTuple):
    """The flags of `plan`."""

    gpu: str | None
    gpus: int = 1
    price: float | None = None  # of one GPU for an hour
    length: int | None = None  # the tokens of every row; None to read the data
    host_memory: str | None = None  # a machine's CPU memory, as a size
    gpu_memory: str | None = None  # these two describe a GPU that is not known, or replace a known GPU's figures
    teraflops: float | None = None


class _Work(NamedTuple):
    """What a step computes, on average."""

    tokens: float
    length: float  # of the sequence that an average token is in
    passes: float  # on each GPU


def report_on(
    given: ModelLike, overrides: Mapping[str, Any] | Sequence[str], request: Request, observer: Observer
) -> dict[str, Any]:
    """Returns the estimate for a recipe, for a run's recipe, or for a model that has none."""
    if is_url(given):
        raise InputError("A server's model cannot be planned for.\n  Give a recipe, a model's folder or a Hub id.")
    if is_run(given):
        given = open_run(Path(str(given)))[0].path / RECIPE
    if is_recipe(given):
        recipe = recipe_of(given, overrides, machine=False, data=request.length is None)
        return report(recipe, request, observer) | {"assumed": None}
    spec, adapter = weights_of(given)
    written = {
        "base_model": spec.model_dump(mode="json", exclude_defaults=True),
        "adapter": {"path": str(adapter.path)} if adapter else {"type": "lora"},
        "data": {"train": os.devnull},
    }
    recipe = recipe_of(written, overrides, machine=False, data=False)
    if request.length is None:
        context = context_length(config_alone(recipe.base_model, key="MODEL").text_config)
        request = request._replace(length=min(_USUAL_LENGTH, context or _USUAL_LENGTH))
    return report(recipe, request, observer) | {"assumed": _assumed(recipe, request)}


def _assumed(recipe: Recipe, request: Request) -> str:
    """Describes the run that is planned for a model without a recipe."""
    what = "every weight"
    if isinstance(recipe.adapter, Lora):
        what = f"LoRA of rank {recipe.adapter.r}"
    elif recipe.adapter:
        what = "its adapter"
    trainer = recipe.trainer
    return f"{trainer.type} of {what}, in steps of {trainer.batch_size:,} rows of {request.length:,} tokens"


def _gpu(request: Request) -> Gpu:
    """Returns the GPU that the flags name or describe."""
    if request.gpu_memory is not None and not is_size(request.gpu_memory):
        raise InputError(f"--gpu-memory: {request.gpu_memory} is not a size.\n  Write one such as 96GB.")
    if request.teraflops is not None and not request.teraflops > 0:
        raise InputError("--teraflops is not a positive number.\n  Give a number above 0.")
    gpu = gpu_named(request.gpu or "", is_described=bool(request.gpu_memory))
    if request.gpu_memory:
        gpu = gpu._replace(gigabytes=size_in_bytes(request.gpu_memory) / 10**9)
    return gpu._replace(teraflops=request.teraflops or gpu.teraflops)


def report(recipe: Recipe, request: Request, observer: Observer) -> dict[str, Any]:
    """Returns the estimate for the recipe's engine if that fits with memory to spare, or else for the first that does.

    If none does, it is for the first engine that just fits, and failing that for the recipe's.
    """
    gpu = _gpu(request)
    for flag in ("gpus", "price", "length"):
        if (getattr(request, flag) or 0) < 0:
            raise InputError(f"--{flag} is negative.\n  Give a number above 0.")
    if not request.gpus or request.length in (0, 1):
        raise InputError("--gpus or --length is too small.\n  Give at least 1 GPU and 2 tokens.")
    for conflict in group_conflicts(recipe, request.gpus):
        raise InputError(f"{conflict.key}: {conflict.cause}.\n  Change it, or --gpus.")
    precision = precision_for(
        recipe.trainer.precision, is_gpu=True, supports_bf16=gpu.has_bf16, supports_fp8=gpu.has_fp8
    )
    recipe = recipe.updated("trainer", precision=precision).updated("engine", processes=request.gpus)
    devices = _devices(recipe, gpu, request)
    data = None
    if request.length:
        first_plan = _from_config(recipe, devices, request.length)
    else:
        models, data = prepare(recipe, observer)
        first_plan = plan_memory(recipe, models, data, devices)
    first_plan.require_possible(recipe)

    tried: list[tuple[list[str], Plan]] = []
    for overrides, candidate in _candidates(recipe, request.gpus):
        if not first_plan.may_change_to(candidate):
            continue
        tried.append((overrides, replace(first_plan, recipe=candidate).settled()))
        if not _tightness(tried[-1][1]):
            break
    chosen = min(range(len(tried)), key=lambda index: _tightness(tried[index][1]))
    overrides, plan = tried[chosen]
    passed_over = tried[:chosen] if plan.fits else tried
    return {
        "gpu": request.gpu.lower() if request.gpu else f"{request.gpu_memory} GPU",
        "teraflops": gpu.teraflops or None,
        "fits": plan.fits,
        "engine": plan.recipe.engine.type,
        "overrides": overrides,
        "memory": plan.facts(),
        "too_large": [{"overrides": words, "total": round(larger.peak)} for words, larger in passed_over],
        "advice": None if plan.fits else advice(plan),
        "steps": plan.subject.total_steps or None,
        "is_sample": recipe.data.streams and not request.length,
        **_time_and_cost(plan, gpu, _work(plan, data), request.price),
    }


def _tightness(plan: Plan) -> int:
    """Returns 0 if the plan has memory to spare, 1 if it only just fits, and 2 if it does not fit."""
    if not plan.fits:
        return 2
    if not plan.has_room:
        return 1
    return 0


def _devices(recipe: Recipe, gpu: Gpu, request: Request) -> Devices:
    capacity = round(gpu.gigabytes * 10**9)
    if recipe.engine.device_memory != "auto" and not request.gpu_memory:
        capacity = size_in_bytes(recipe.engine.device_memory)
    host = None
    if request.host_memory is not None:
        if not is_size(request.host_memory):
            raise InputError(f"--host-memory: {request.host_memory} is not a size.\n  Write one such as 512GB or 2TB.")
        host = size_in_bytes(request.host_memory)
    return Devices("cuda", request.gpus, capacity, 0, min(request.gpus, _GPUS_OF_A_MACHINE), host)


def _from_config(recipe: Recipe, devices: Devices, length: int) -> Plan:
    """Returns the plan for rows of this length. It reads neither the data nor a tokenizer."""
    options = recipe.trainer
    base = config_alone(recipe.base_model, head_for(options))
    frozen = {key: config_alone(spec, frozen_head(spec), key) for key, spec in recipe.frozen_models().items()}
    sides = 2 if options.task in (Task.PAIRS, Task.SCORED_PAIRS) else 1
    cap = recipe.preprocessing.global_max_sequence_length
    if cap:
        length = min(length, sides * cap)
    max_length = sides * (context_length(base.text_config) or _LONGEST_ROW)
    if length > max_length:
        raise InputError(f"--length: {length:,} tokens are more than the model takes.\n  Write {max_length} or less.")
    subject = Subject(base, frozen, cap=None, total_steps=options.max_steps or 0)
    return Plan(recipe, devices, subject, steps_of_length(length, options))


def _work(plan: Plan, data: DataSummary | None) -> _Work:
    """Returns what an average step computes: from the data, or else from the plan's made-up rows."""
    if data is None:
        (step,) = plan.steps
        length = len(step[0].sequences[0])
        rows_in_a_pass = max(1, int(plan.recipe.trainer.micro_batch_tokens) // length)
        return _Work(len(step) * length, length, math.ceil(len(step) / plan.data_parallel_size / rows_in_a_pass))
    epoch = plan.epoch(data)
    steps = data.order.steps_per_epoch
    lengths = data.preview.used_column("longest").astype(float)
    passes = max(1, epoch.passes / steps / plan.data_parallel_size)
    return _Work(epoch.computed_tokens / steps, float((lengths**2).sum() / lengths.sum()), passes)


def _candidates(recipe: Recipe, gpus: int) -> Iterator[tuple[list[str], Recipe]]:
    """Yields the recipe, and then copies whose engines take less memory and more time, each with its overrides."""
    yield [], recipe
    settings: list[dict[str, Any]] = []  # of fsdp
    if gpus > _GPUS_OF_A_MACHINE:
        settings.append({"shard_over": _GPUS_OF_A_MACHINE})
    if gpus > 1:
        settings.append({})
    settings.append({"offload": "all"})
    settings += [{"sequence_parallel": size, **more} for more in ({}, {"offload": "all"}) for size in (2, 4, 8)]
    kept = recipe.engine.model_dump(mode="json", include=_OF_ANY_ENGINE, exclude_defaults=True)
    for setting in settings:
        keys = {"type": "fsdp"} | setting | kept
        other = recipe.model_copy(update={"engine": Fsdp.model_validate(keys | {"processes": gpus})})
        if other != recipe and not any(group_conflicts(other, gpus)):
            yield [f"engine={yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=999).strip()}"], other


def _time_and_cost(plan: Plan, gpu: Gpu, work: _Work, price: float | None) -> dict[str, list[float] | None]:
    """Returns the lower and upper bound of each time and of the cost.

    They are None if the plan does not fit, samples or is in fp32: the GPU's rate says little of the last two.
    """
    options = plan.recipe.trainer
    is_known = plan.fits and not options.sampling_options and options.precision not in (Precision.FP32, Precision.FP8)
    if not (is_known and gpu.teraflops):
        return dict.fromkeys(("step_seconds", "offload_seconds", "hours", "cost"))
    offloading = offload_seconds(plan, gpu, work.passes)
    computing = step_seconds(plan, gpu, work.tokens, work.length)
    seconds = [sum(parts) for parts in zip(computing, offloading, strict=True)]
    hours = cost = None
    if plan.subject.total_steps:
        hours = [bound * plan.subject.total_steps / 3600 for bound in seconds]
        if plan.recipe.optimizer.learning_rate == "auto":
            hours[-1] *= 1 + MOST_EXTRA
        if price is not None:
            cost = [bound * price * plan.devices.count for bound in hours]
    return {"step_seconds": seconds, "offload_seconds": offloading, "hours": hours, "cost": cost}
