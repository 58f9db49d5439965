"""Builds the Dataset that a run trains on, from the token cache or from a stream."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ftcli.build.data import Prepared
from ftcli.data.dataset import CachedDataset, Dataset, WithSpares
from ftcli.data.streaming import StreamingDataset
from ftcli.engines.ranks import Ranks
from ftcli.observer import Observer
from ftcli.recipe.trainers import Grpo


def build_dataset(prepared: Prepared, ranks: Ranks, observer: Observer, closing: ExitStack) -> Dataset:
    """Returns the training Dataset. A stream starts to read at `load_state_dict`, and ends with `closing`."""
    options = prepared.recipe.trainer
    order = prepared.order
    updates = options.updates_per_batch
    origins = [share.origin for share in prepared.train.shares]
    evaluated = prepared.eval if prepared.recipe.data.on_overlap == "drop" else None
    stream = partial(
        StreamingDataset, origins, prepared.tokeniser, evaluated, order.batch_size, ranks=ranks, closing=closing
    )
    dataset: Dataset = CachedDataset(prepared.train, order, updates)
    if prepared.train.is_sample:
        dataset = stream(order.seed, prepared.rate.total, warn=observer.warn, steps_per_batch=updates)
    if not isinstance(options, Grpo):
        return dataset

    # The spares are the same rows in another shuffle, so that using some does not change the later steps' prompts.
    seed = (options.seed + 1) % 2**32
    count = options.resample
    spares: Dataset = CachedDataset(prepared.train, replace(order, seed=seed))
    if prepared.train.is_sample and count:
        # The steps' own stream warns of these rows. A failed step is saved as of the last spare before its own.
        spares = stream(seed, prepared.rate.total * count, warn=lambda text: None, batches_held=count + 1)
    return WithSpares(dataset, spares, count, updates)
