"""This module defines the `TextGenerator` interface, and the values that go into it and come out.

A generator runs episodes. An episode is a Python generator: it yields a Prompt with one seed and is sent the Sample, or
it yields a Future, such as a tool's call, and is sent the result. A plain prompt is an episode of one turn.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ftcli.forward.prefix_cache import PrefixCache
from ftcli.recipe.sampling import Sampling

T = TypeVar("T")
Ids = NDArray[np.int32]
Seed = tuple[int, ...]


class Prompt(NamedTuple):
    """A prompt holds the tokens to continue, and a seed for each sample that is wanted of them."""

    ids: Ids
    seeds: Sequence[Seed]
    max_tokens: int  # in a sample


@dataclass
class Sample:
    """A sample holds the tokens that were drawn after a prompt, with their log-probabilities."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if it stopped
    log_probs: list[float] = field(default_factory=list)  # under the distribution that they were drawn from
    entropy: float = 0.0  # of that distribution, summed over the tokens
    stopped: bool = False


@dataclass
class ChatCache:
    """This keeps a conversation's keys and values for its next turn. They are valid only until the weights change."""

    prefix: PrefixCache | None = None


class SamplingParams(NamedTuple):
    """These settings say how tokens are drawn, and where a sample stops."""

    sampling: Sampling
    stop_ids: Collection[int]
    vocabulary: int | None = None  # draw only ids below this
    multi_turn: bool = False  # episodes may call tools and ask again, so their keys and values are worth keeping
    stops_after: Callable[[Sample], bool] | None = None  # another way to end, such as a stop string; not for a server
    on_token: Callable[[Sample], None] | None = None  # is shown a sample after each of its tokens
    forced: Sequence[Sequence[int]] = ()  # each row's tokens, to take in place of drawing, for comparing two methods
    chat_cache: ChatCache | None = None  # is continued from, and then replaced, in a batch of one sample


Episode: TypeAlias = Generator[Prompt | Future[Any], Any, T]


class TextGenerator(Protocol):
    """A generator draws a model's samples. Every rank must make the same calls, and gets all the results."""

    def submit(self, groups: Sequence[Sequence[Episode[T]]], params: SamplingParams) -> Callable[[], list[T]]:
        """Starts the episodes, and returns a function that waits for their results, in order.

        The episodes of a group begin with the same prompt.
        """

    def sync_weights(self, step: int) -> None:
        """Makes later episodes use the model's present weights, which are those after `step`."""

    def metrics(self) -> dict[str, float]:
        """Returns the generator's own values for a step's line of metrics."""
