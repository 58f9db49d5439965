"""Opens the configs and tokenizers of a run's models, and checks that they suit its rows. It loads no weights."""

from dataclasses import dataclass, field, replace

import numpy as np

from ftcli.build.agent import describe_tools, with_tools
from ftcli.build.teacher_prompts import build_teacher_prompts
from ftcli.build.tokenizer import base_and_merger, reward_example, reward_merger
from ftcli.data.cache.splits import Split
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.head_merging import ClassMerger, EmbedMerger, RerankMerger
from ftcli.data.encode.merging import Merger
from ftcli.data.encode.rendering import end_of_text
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.errors import InputError, listing
from ftcli.model.base import ModelInfo, open_base
from ftcli.model.heads import REWARD_HEAD, Head
from ftcli.model.positions import context_length
from ftcli.model.vision import placeholder_id
from ftcli.recipe.compatibility import IMAGES, NO_TEMPLATE, RAW_TEXT_ROWS, require_compatible
from ftcli.recipe.data import Task
from ftcli.recipe.models import BaseModel
from ftcli.recipe.rewards import Model
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Classify, Gkd
from ftcli.rewards.toolbox import Description
from ftcli.rewards.trial import require_answers
from ftcli.trainers.teacher_prompts import TeacherPrompts

TEACHER = "trainer.teacher"


@dataclass(frozen=True)
class RunModels:
    """A run's models without their weights, and what turns its rows into their tokens."""

    base: ModelInfo
    merger: Merger
    tools: Description | None  # of an agent
    frozen: dict[str, ModelInfo] = field(default_factory=dict)  # by the keys of `Recipe.frozen_models`
    data_formats: frozenset[str] = frozenset()  # of the rows
    teacher_prompts: TeacherPrompts | None = None  # if a teacher does not read the student's
    classes: Classify | None = None  # classify's options, with the problem, labels and weights of its training rows

    @property
    def has_chats(self) -> bool:
        """Returns whether some rows are conversations. A head's rows are plain texts."""
        has_head_rows = isinstance(self.merger, ClassMerger | RerankMerger | EmbedMerger)
        return bool(self.data_formats - {RAW_TEXT}) and not has_head_rows

    @property
    def has_text(self) -> bool:
        return RAW_TEXT in self.data_formats

    @property
    def stop_ids(self) -> list[int]:
        """Returns the stop tokens that the rows train, the usual one first."""
        stop_ids = []
        if self.has_chats:
            stop_ids += self.merger.renderer.stop_ids
        if self.has_text:
            stop_ids.append(end_of_text(self.merger.tokens))
        return list(dict.fromkeys(stop_ids))


def open_models(recipe: Recipe) -> RunModels:
    """Opens what tokenising needs: the base model, any tools, and any teacher's prompts. `for_rows` adds the rest."""
    base, merger = base_and_merger(recipe)
    tools = describe_tools(recipe)
    if tools and not isinstance(merger.renderer, ChatRenderer):
        require_compatible(recipe, NO_TEMPLATE)
    models = RunModels(base, with_tools(merger, tools), tools)
    trainer = recipe.trainer
    if not (isinstance(trainer, Gkd) and trainer.teacher_has_prompts):
        return models
    teacher = _open_frozen(recipe, TEACHER, base, longest=0) if trainer.teacher else base
    return replace(models, teacher_prompts=build_teacher_prompts(trainer, base, merger, teacher))


def for_rows(models: RunModels, recipe: Recipe, splits: list[Split], expert: Split | None = None) -> RunModels:
    """Adds the frozen models, and what depends on the rows. It raises if a model or a reward cannot take them."""
    trainer = recipe.trainer
    merger = models.merger
    base = replace(models.base, sees_images=_has_images(recipe, merger, [*splits, expert]))
    for split in splits:
        require_answers(trainer.reward_specs, split, merger.tokens)
    longest = _longest_sequence(splits, merger.cap, trainer.longest_sample)
    frozen = {key: _open_frozen(recipe, key, base, longest) for key in recipe.frozen_models()}
    for model in frozen.values():
        if model.head:  # a reward model fails now if it cannot read such rows
            prompt = splits[0][0]
            assert prompt.record is not None
            reward_example(reward_merger(model), model, prompt.source, prompt.record.messages, "An answer.")
    formats = frozenset(name for split in splits for name in split.data_formats)
    if RAW_TEXT in formats:
        require_compatible(recipe, RAW_TEXT_ROWS)
    return replace(models, base=base, frozen=frozen, data_formats=formats)


def _longest_sequence(splits: list[Split], cap: int | None, longest_sample: int) -> int:
    """Returns the most tokens that a row can have with its sample. A stream's later rows may fill the length limit."""
    longest = max(int(split.column("longest").max()) for split in splits)
    if splits[0].is_sample:
        return cap or longest
    longest += longest_sample
    return min(longest, cap or longest)


def _has_images(recipe: Recipe, merger: Merger, splits: list[Split | None]) -> bool:
    """Returns whether any row has an image. It raises if one has, and the recipe cannot train on images."""
    for split in splits:
        if split is None or not split.has_images:
            continue
        first = split.place(int(np.flatnonzero(split.column("images"))[0]))
        require_compatible(recipe, IMAGES, f"{first} has an image, and")
        assert merger.images is not None
        merger.images.require_limit_in_effect()
        return True
    return False


def frozen_head(spec: BaseModel) -> Head | None:
    """Returns the head of a model that does not train: one score if it is among the rewards."""
    return REWARD_HEAD if isinstance(spec, Model) else None


def require_reward_model(model: ModelInfo) -> None:
    """Raises unless a model that is to score samples has a head that was trained for that."""
    if model.lacks_head:
        cause = f"{model.key}: {model.spec.name} is not a reward model."
        raise InputError(f"{cause}\n  Give the model folder of a reward run.")


def _open_frozen(recipe: Recipe, key: str, base: ModelInfo, longest: int) -> ModelInfo:
    """Opens the frozen model at `key`. It raises if that cannot read the base's tokens, or `longest` of them."""
    spec = recipe.frozen_models()[key]
    other = open_base(spec, frozen_head(spec), key)
    if isinstance(recipe.trainer, Gkd) and recipe.trainer.teacher_tokenizer == "own":
        return other  # TeacherMerger checks each row in the teacher's own tokens
    other = replace(other, sees_images=base.sees_images and not other.head)
    if other.sees_images and placeholder_id(other.config) != placeholder_id(base.config):
        raise InputError(
            f"{key}: {spec.name} does not take images in the form that base_model does.\n  "
            "Give a model of base_model's family."
        )
    ours = base.tokenizer.get_vocab()
    theirs = other.tokenizer.get_vocab()
    if other.head:
        require_reward_model(other)
    elif ours != theirs:
        odd = sorted(token for token in ours | theirs if ours.get(token) != theirs.get(token))
        cause = (
            f"{key}: {spec.name} has another vocabulary than the model that is trained (they differ at "
            f"{listing(odd, 3)})."
        )
        other_way = ", or set trainer.teacher_tokenizer to own" if key == TEACHER else ""
        raise InputError(f"{cause}\n  Give a model with the same tokenizer{other_way}.")
    elif recipe.trainer.task == Task.REWARDED and other.text_config.vocab_size < base.text_config.vocab_size:
        cause = (
            f"{key}: {spec.name} has a smaller embedding table than base_model, so it cannot score every token that "
            "may be sampled."
        )
        raise InputError(f"{cause}\n  Give a model that is padded to the same size.")
    context = context_length(other.text_config)
    if context and longest > context:
        cause = f"{key}: a row can have {longest:,} tokens, which is more than this model's context length."
        raise InputError(f"{cause}\n  Set preprocessing.global_max_sequence_length to {context}.")
    return other
