"""Decides how a run computes among its proven ways: as it did before a resume, as the cache has it, or by a race."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import TypeAdapter

from ftcli.build.config import BuildContext
from ftcli.disk import cache
from ftcli.engines.base import Engine
from ftcli.errors import listing
from ftcli.forward.verify import Optimization
from ftcli.runs.provenance import versions
from ftcli.runs.state import RaceResult
from ftcli.training.race import Course, apply, race
from ftcli.training.runner import ModelRunner

_LONGEST_ROW = 1 << 15  # tokens. With longer rows a race would take minutes
_FILE = "result.json"
_RESULT = TypeAdapter(RaceResult)


def choose_fastest(
    context: BuildContext,
    runner: ModelRunner,
    engine: Engine,
    table: Sequence[Optimization],
    course: Course,
) -> RaceResult | None:
    """Switches the runner to the fastest way, and says which that is. Returns None if the run has no race."""
    ranks = context.ranks
    if not _is_raced(context, course):
        return None
    proven = runner.scorer.optimizations.names
    forced = {"compile"} if context.config.written.engine.compile is True else set()
    entries = [entry for entry in table if entry.race and entry.name in proven - forced]
    device = ranks.from_first(lambda: _device_name(ranks.device))

    earlier = course.earlier
    result = earlier if earlier and earlier.device == device and earlier.micro_batch_tokens in course.budgets else None
    path = cache.entry("race", _identity(context, runner, course, device))
    if result:
        result = replace(result, without=[name for name in result.without if name not in forced])
    else:
        result = ranks.from_first(lambda: _cached(path / _FILE))
    is_earlier = result is not None
    if not result:
        result = replace(race(runner, engine, entries, course), device=device)
        if ranks.first:
            with cache.locked(path), cache.building(path) as folder:
                (folder / _FILE).write_bytes(_RESULT.dump_json(result))
    apply(runner, proven, result)
    if len(result.seconds) > 1:
        context.observer.note(_described(result, entries) + (" (timed earlier)" if is_earlier else ""))
    return result


def _is_raced(context: BuildContext, course: Course) -> bool:
    """Returns whether the run has a race. A CPU's ways are ranked already, and DeepSpeed cannot drop a gradient."""
    longest = max(len(sequence) for example in course.examples for sequence in example.sequences)
    return context.ranks.device.type == "cuda" and context.recipe.engine.type != "deepspeed" and longest <= _LONGEST_ROW


def _device_name(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).name)


def _identity(context: BuildContext, runner: ModelRunner, course: Course, device: str) -> object:
    """Returns all that a race's result depends on. Counts are rounded, so that like runs share a result."""
    recipe = context.recipe
    packer = runner.packer
    tokens = sum(example.tokens for example in course.examples)
    computed = sum(packer.batch(micro_batch).input_ids.size for micro_batch in packer.cut(course.examples))
    counts = [tokens, computed, len(course.examples), course.steps]
    settings = {
        "base_model": {"quantization", "quantize_experts", "quantize_embeddings", "unpack"},
        "adapter": {"r", "target_modules", "dropout", "dora", "experts", "modules_to_save"},
        "trainer": {"type", "precision", "tf32", "activation_checkpointing"},
    }
    return [
        [device, context.ranks.size, versions(recipe), torch.version.cuda],
        [runner.scorer.config.to_json_string(), recipe.model_dump(mode="json", include=settings)],
        [context.config.written.engine.model_dump(mode="json"), sorted(runner.scorer.optimizations.names)],
        [list(course.budgets), [count.bit_length() for count in counts]],
    ]


def _cached(path: Path) -> RaceResult | None:
    with suppress(OSError, ValueError):  # a damaged entry is raced again
        return _RESULT.validate_json(path.read_bytes())
    return None


def _described(result: RaceResult, entries: Sequence[Optimization]) -> str:
    dropped = [entry.title for entry in entries if entry.name in result.without]
    text = f"Fastest of {len(result.seconds)} ways on this {result.device}: "
    text += f"micro-batches of {result.micro_batch_tokens:,} tokens"
    if dropped:
        text += f", without {listing(dropped, len(dropped))}"
    return text
