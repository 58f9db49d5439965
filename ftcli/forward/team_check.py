"""Whether a model gives the same scores when a team of ranks shares its tokens."""

import torch

from ftcli.data.packing import Batch
from ftcli.errors import InputError, first_line
from ftcli.forward.scorer import Scorer
from ftcli.forward.team import Team
from ftcli.model.positions import rope_group
from ftcli.model.structure import setting

_TOLERANCE = {True: 1e-4, False: 2e-2}  # of the scores' size, by whether they are computed in fp32


def join_team(scorer: Scorer, team: Team, probe: Batch) -> None:
    """From now on the scorer computes only its part of each batch. It raises if the model does not allow that."""
    if why := _obstacle(scorer, team) or _difference(scorer, team, probe):
        cause = f"engine.sequence_parallel: {type(scorer.model).__name__} cannot share its tokens: {why}."
        raise InputError(f"{cause}\n  Remove the key, and set trainer.activation_checkpointing to offloaded.")


def _obstacle(scorer: Scorer, team: Team) -> str:
    """Those that a short probe would not show, or that it would fail on."""
    obstacles = {
        "it has token mixers besides attention": scorer.mixers.modules,
        "it does not take the prefix tree": scorer.path.layout != "tree",
        f"it has fewer than {team.size} heads": setting(scorer.config, "num_attention_heads") < team.size,
        "its RoPE changes with the length of a pass": rope_group(scorer.config, 1),
        "its attention changes with a token's place": getattr(scorer.config, "attn_temperature_tuning", False),
    }
    return next(filter(obstacles.get, obstacles), "")


@torch.no_grad()
def _difference(scorer: Scorer, team: Team, probe: Batch) -> str:
    alone = scorer(probe).log_probs
    scorer.team = team
    scorer.use(scorer.path)
    try:
        distance = float((scorer(probe).log_probs - alone).abs().mean())
    except (RuntimeError, ValueError, IndexError) as error:
        return first_line(error)
    allowed = _TOLERANCE[scorer.compute_dtype == torch.float32] * max(1.0, float(alone.abs().mean()))
    return "" if distance <= allowed else f"its scores then differ by {distance:.2g}"
