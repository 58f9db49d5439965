"""Checks the collectives that the engines use, over all the visible GPUs or over two processes on a CPU."""

import sys
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ftcli.commands.doctor.checks import FailedError, SkippedError
from ftcli.engines.joining import join
from ftcli.engines.launch import follow_launcher, launch, tell_launcher
from ftcli.engines.ranks import Ranks
from ftcli.errors import RunError, first_line
from ftcli.recipe.schema import Device

if TYPE_CHECKING:  # a rank has no need of transformers, which is slow to import
    from ftcli.commands.doctor.sandbox import Sandbox

_ELEMENTS = 1 << 20  # enough to go the way that gradients do


def check(sandbox: "Sandbox") -> str:
    """Launches the ranks, each of which runs every collective and compares the result."""
    kind = sandbox.device.type
    if kind == "mps":
        raise SkippedError("MPS has no collectives.")
    count = torch.cuda.device_count() if kind == "cuda" else 2
    try:
        launch([sys.executable, "-P", "-m", __name__, kind], count, lambda: None)
    except RunError as error:
        raise FailedError(first_line(error)) from error
    return f"all_reduce, broadcast, all_gather and reduce_scatter on {count} x {kind}"


def _wrong_collectives(ranks: Ranks) -> list[str]:
    """Runs each collective on known values, and returns the names of those that gave a wrong result."""

    def of_rank(rank: int) -> torch.Tensor:
        return (torch.arange(_ELEMENTS * ranks.size, device=ranks.device) % 251 + rank).float()

    everyone = torch.stack([of_rank(rank) for rank in range(ranks.size)])
    summed = of_rank(ranks.rank)
    sent = of_rank(ranks.rank)
    gathered = list(torch.zeros_like(everyone))
    scattered = summed.new_zeros(_ELEMENTS)
    dist.all_reduce(summed)
    dist.broadcast(sent, src=ranks.size - 1)
    dist.all_gather(gathered, of_rank(ranks.rank))
    dist.reduce_scatter(scattered, list(of_rank(ranks.rank).chunk(ranks.size)))
    is_right = {
        "all_reduce": torch.equal(summed, everyone.sum(0)),
        "broadcast": torch.equal(sent, everyone[-1]),
        "all_gather": torch.equal(torch.stack(gathered), everyone),
        "reduce_scatter": torch.equal(scattered, everyone.sum(0).chunk(ranks.size)[ranks.rank]),
        "all_gather_object": ranks.gather(ranks.rank) == list(range(ranks.size)),
    }
    return [name for name, right in is_right.items() if not right]


def _rank_main(device: Device) -> None:
    follow_launcher()
    try:
        with join(sharded=True, asked=device) as ranks:
            wrong = _wrong_collectives(ranks)
            if wrong:
                raise RunError(f"{' and '.join(wrong)} gave a wrong result.")
    except Exception as error:  # a collective may fail in any way
        tell_launcher(RunError(first_line(error)))
        sys.exit(1)


if __name__ == "__main__":
    _rank_main(Device(sys.argv[1]))
