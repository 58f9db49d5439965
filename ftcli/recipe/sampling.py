"""Defines the recipe's `trainer.sampling` section: how tokens are drawn, and what draws them."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from ftcli.recipe.marks import Mark
from ftcli.recipe.values import AbsolutePath, Count, Seconds, Section, Text, WebAddress


class Sampling(Section):
    """Says how the tokens of a sample are drawn."""

    max_new_tokens: Count = 256
    """The most tokens in a sample, with its stop token. With tools, in all of a rollout's turns and results."""
    temperature: Annotated[float, Field(ge=0)] = 1
    """Logits are divided by this; 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Draw from the likeliest tokens that add up to this share."""
    top_k: Count | None = None
    """Draw from at most this many of the likeliest tokens."""

    @property
    def filters_greedy_choice(self) -> bool:
        """Returns whether top_k or top_p is set at temperature 0, where neither has an effect."""
        return not self.temperature and (self.top_k is not None or self.top_p < 1)


class SamplingEngine(StrEnum):
    """Names what draws the policy's samples in training."""

    FTCLI = "ftcli"
    VLLM = "vllm"


class TrainingSampling(Sampling):
    """Says how samples are drawn in training, and whether ftcli or a vLLM server draws them."""

    engine: SamplingEngine = SamplingEngine.FTCLI
    """ftcli samples in the training processes. vllm uses a server, and needs url or gpus; see docs/how-to/vllm.md."""
    url: WebAddress | None = None
    """For vllm: a server that is running, such as http://localhost:8000. Its weights are replaced."""
    api_key_variable: Text | None = None
    """For vllm at a url: the environment variable that holds its key."""
    gpus: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    """For vllm: start a server on these GPUs, counted among the visible ones. Training takes those before them."""
    server_arguments: Annotated[list[Text], Mark.SECRET] = Field(default_factory=list)
    """For vllm on gpus: more arguments for vllm serve, such as --gpu-memory-utilization=0.8."""
    shared_folder: AbsolutePath | None = None
    """For vllm: where weights are put for the server to read, by the same path; null is the temporary folder."""
    timeout: Seconds = 600
    """For vllm: seconds for one request, after which it is tried again."""
    ahead: Annotated[int, Field(ge=0, le=64)] | bool = 0
    """Begin a step's samples up to this many steps early, which is also how stale they can be. true is 1."""
    max_importance: Annotated[float, Field(ge=1)] = 2
    """For grpo's correction: the most that a token's weight, its probability here over the sampler's, may be."""
    min_importance: Annotated[float, Field(ge=0, le=1)] = 0.5
    """For grpo's correction mask: a token is left out if that weight is below this, or above max_importance."""

    @property
    def drawing(self) -> Sampling:
        """Returns only the keys that say how tokens are drawn, without those of the server."""
        return Sampling(**self.model_dump(include=set(Sampling.model_fields)))


SAMPLER_KEYS = tuple(name for name in TrainingSampling.model_fields if name not in Sampling.model_fields)
IMPORTANCE_KEYS = ("max_importance", "min_importance")
SERVER_KEYS = tuple(name for name in SAMPLER_KEYS if name not in ("ahead", *IMPORTANCE_KEYS))
