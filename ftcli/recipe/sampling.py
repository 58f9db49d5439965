"""Defines the recipe's `trainer.sampling` section: how tokens are drawn, and what draws them."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from ftcli.recipe.marks import Mark
from ftcli.recipe.values import AbsolutePath, Count, Seconds, Section, Text, WebAddress


class Sampling(Section):
    """Says how the tokens of a sample are drawn."""

    max_new_tokens: Count = 256
    """The maximum number of tokens in a sample, including its stop token. With tools, the limit covers all of a
    rollout's turns and tool results."""
    temperature: Annotated[float, Field(ge=0)] = 1
    """The sampling temperature. 0 always picks the most likely token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample only from the most likely tokens whose probabilities add up to this value."""
    top_k: Count | None = None
    """Sample only from this many of the most likely tokens."""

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
    """What generates the samples. ftcli samples inside the training processes. vllm uses a vLLM server, and needs url
    or gpus. See docs/how-to/vllm.md."""
    url: WebAddress | None = None
    """For vllm: the URL of a running server, such as http://localhost:8000. Training replaces the server's weights."""
    api_key_variable: Text | None = None
    """For vllm with url: the environment variable that holds the server's API key."""
    gpus: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    """For vllm: start a server on these GPUs, numbered from 0 among the visible GPUs. Training uses the GPUs before
    them."""
    server_arguments: Annotated[list[Text], Mark.SECRET] = Field(default_factory=list)
    """For vllm with gpus: extra arguments for vllm serve, such as --gpu-memory-utilization=0.8."""
    shared_folder: AbsolutePath | None = None
    """For vllm: the folder through which new weights reach the server, which must see it at the same path. null uses
    the temporary folder."""
    timeout: Seconds = 600
    """For vllm: the time limit in seconds for one request. A request that takes longer is retried."""
    ahead: Annotated[int, Field(ge=0, le=64)] | bool = 0
    """Start sampling for a step up to this many steps early. The samples then come from weights that are up to this
    many steps old. true means 1."""
    max_importance: Annotated[float, Field(ge=1)] = 2
    """For grpo's trainer.correction: the upper limit on a token's importance weight, which is its probability in the
    trainer divided by its probability in the sampler."""
    min_importance: Annotated[float, Field(ge=0, le=1)] = 0.5
    """For grpo with correction: mask, a token is left out of the loss if its importance weight is below this value or
    above max_importance."""

    @property
    def drawing(self) -> Sampling:
        """Returns only the keys that say how tokens are drawn, without those of the server."""
        return Sampling(**self.model_dump(include=set(Sampling.model_fields)))


SAMPLER_KEYS = tuple(name for name in TrainingSampling.model_fields if name not in Sampling.model_fields)
IMPORTANCE_KEYS = ("max_importance", "min_importance")
SERVER_KEYS = tuple(name for name in SAMPLER_KEYS if name not in ("ahead", *IMPORTANCE_KEYS))
