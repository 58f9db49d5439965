"""This module defines the `TextGenerator` interface, and the values that go into it and come out.

A generator runs episodes. An episode is a Python generator: it yields a Prompt with one seed and is sent the Sample, or
it yields a Future, such as a tool's call, and is sent the result. A plain prompt is an episode of one turn. An episode
that needs several samples at once yields a Branch for each.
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
Routes = NDArray[np.int16]  # the experts that each token was given to, [tokens, layers, chosen]


class Prompt(NamedTuple):
    """A prompt holds the tokens to continue, and a seed for each sample that is wanted of them."""

    ids: Ids
    seeds: Sequence[Seed]
    max_tokens: int  # in a sample
    # For each seed, settings that replace those of the other samples. Only a model in this process follows them.
    overrides: Sequence["SamplingParams"] = ()

    def for_seeds(self, start: int, stop: int) -> "Prompt":
        """Returns the prompt with only a slice of its seeds."""
        return self._replace(seeds=self.seeds[start:stop], overrides=self.overrides[start:stop])


@dataclass
class Sample:
    """A sample holds the tokens that were drawn after a prompt, with their log-probabilities."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if it stopped
    log_probs: list[float] = field(default_factory=list)  # under the distribution that they were drawn from
    entropy: float = 0.0  # of that distribution, summed over the tokens
    stopped: bool = False
    likeliest: list[dict[int, float]] = field(default_factory=list)  # for each token, log-probabilities by id, if asked
    routes: Routes | None = field(default=None, compare=False)  # with the prompt's; see routes.py
    weights_step: int = 0  # how many steps the weights had taken when it was begun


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
    likeliest: int = 0  # how many of the likeliest tokens to keep for each token that is drawn
    needs_routes: bool = False  # a server must give each sample's; a model here does if it has the extension
    stops_after: Callable[[Sample], bool] | None = None  # another way to end, such as a stop string; not for a server
    on_token: Callable[[Sample], None] | None = None  # is shown a sample after each of its tokens
    forced: Sequence[Sequence[int]] = ()  # each row's tokens, to take in place of drawing, for comparing two methods
    chat_cache: ChatCache | None = None  # is continued from, and then replaced, in a batch of one sample


class Branch(NamedTuple):
    """Asks for another episode to run beside the episode that yields this. Its result is not kept."""

    episode: "Episode[Any]"


Episode: TypeAlias = Generator[Prompt | Future[Any] | Branch, Any, T]


class TextGenerator(Protocol):
    """A generator draws a model's samples. Every rank must make the same calls, and gets all the results."""

    def submit(self, groups: Sequence[Sequence[Episode[T]]], params: SamplingParams) -> Callable[[], list[T]]:
        """Starts the episodes, and returns a function that waits for their results, in order.

        The episodes of a group begin with the same prompt. More episodes may be submitted before these are waited for.
        """

    def sync_weights(self, step: int) -> None:
        """Makes later samples use the model's present weights, which are those after `step`."""

    def metrics(self) -> dict[str, float]:
        """Returns the generator's own values for a step's line of metrics."""
