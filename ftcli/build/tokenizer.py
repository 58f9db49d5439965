"""Builds the tokenizer's side of a run: the base model's config, its chat template, and the Merger."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ftcli.data.encode.chat_template import CHATML_TOOLS, arguments
from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.head_merging import ClassMerger, EmbedMerger, EncoderRewardMerger, RerankMerger
from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.encode.merging import Merger
from ftcli.data.encode.preference_pairs import PreferenceMerger, RewardMerger
from ftcli.data.encode.prompts import PromptMerger
from ftcli.data.encode.rendering import PlainRenderer, Renderer
from ftcli.data.encode.tokens import MARK, Tokens, UnfitError
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Conversation, Message, Part
from ftcli.errors import InputError, did_you_mean
from ftcli.model.base import (
    ModelInfo,
    end_texts_with_eos,
    open_base,
    with_adapter,
    with_classes,
    with_padding,
    with_tokens,
)
from ftcli.model.heads import REWARD_HEAD, Classifier, Embedder, head_for, read_embedder, stored_head
from ftcli.model.positions import context_length
from ftcli.model.structure import is_bidirectional
from ftcli.model.vision import load_processor, placeholder_id, processor_digest
from ftcli.recipe.data import Preprocessing, Task
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Classify, Embed, HeadOptions, Rerank, RerankLoss


def base_and_merger(recipe: Recipe) -> tuple[ModelInfo, Merger]:
    """Opens the base model's config and tokenizer, with any new tokens, and makes the Merger for its trainer."""
    options = recipe.preprocessing
    trainer = recipe.trainer
    base = open_base(recipe.base_model, head_for(trainer))
    if isinstance(recipe.adapter, ContinuedLora):
        base = with_adapter(base, recipe.adapter.path)
    base = with_tokens(base, options.new_special_tokens)
    if isinstance(trainer, HeadOptions):
        return _head_and_merger(base, options, trainer)
    if base.head and not is_bidirectional(base.config):
        base = with_padding(base, merger_for(options, base, trainer.task).renderer.marker_ids)
    return base, merger_for(options, base, trainer.task, trainer.longest_sample)


def _head_and_merger(base: ModelInfo, options: Preprocessing, trainer: HeadOptions) -> tuple[ModelInfo, Merger]:
    """Returns the base with its head's details and a tokenizer that needs no template, and the Merger for that."""
    is_new = stored_head(base.spec, base.config) is None
    if isinstance(trainer, Embed):
        base = replace(base, head=read_embedder(base.spec, base.config, trainer))
    if isinstance(trainer, Classify) and trainer.knows_outputs:  # otherwise the training rows will say
        base = with_classes(base, trainer.problem, trainer.labels or ())
    if not is_bidirectional(base.config):
        if is_new or isinstance(base.head, Classifier):
            base = with_padding(base, ())
        if is_new:
            end_texts_with_eos(base.tokenizer)

    parts = _plain_parts(options, base)
    cap = parts[3]
    if cap:  # so that a client's tokenizer cuts a text as training does
        base.tokenizer.model_max_length = cap
    if isinstance(trainer, Classify):
        return base, ClassMerger(*parts)
    if isinstance(trainer, Rerank):
        return base, RerankMerger(*parts, is_listwise=trainer.loss == RerankLoss.LISTWISE)
    assert isinstance(base.head, Embedder)
    width = base.text_config.hidden_size
    if max(trainer.matryoshka, default=0) > width:
        raise InputError(f"trainer.matryoshka: this model's vectors have {width} dimensions.\n  Write smaller sizes.")
    embedder = replace(base.head, max_length=cap)
    prompts = embedder.prompts["query"], embedder.prompts["document"]
    return replace(base, head=embedder), EmbedMerger(*parts, embedder.pooling, *prompts, embedder.pools_prompt)


def _plain_parts(options: Preprocessing, base: ModelInfo) -> tuple[Tokens, Renderer, Preprocessing, int | None, int]:
    """Returns the first arguments of a Merger for plain texts."""
    tokens = Tokens(base.tokenizer, options.new_special_tokens)
    return tokens, PlainRenderer(tokens, stops=False), options, _length_cap(options, base), base.text_config.vocab_size


def reward_merger(reward_model: ModelInfo) -> RewardMerger:
    """Returns the Merger that tokenises for a reward model, with that model's tokenizer and template."""
    merger = merger_for(Preprocessing(special_tokens="text"), reward_model, Task.SCORED_PAIRS)
    assert isinstance(merger, RewardMerger)
    return merger


def reward_example(
    merger: RewardMerger, reward_model: ModelInfo, source: str, prompt: list[dict[str, str]], text: str
) -> Example:
    """Tokenises a prompt and a sampled answer for a reward model. It raises if the model's template refuses them."""
    written = [*prompt, {"role": "assistant", "content": text.replace(MARK, "")}]
    messages = tuple(Message(message["role"], (Part(message["content"]),)) for message in written)
    try:
        return Example(source, (replace(merger, cap=None).sequence(Conversation(source, messages)),))
    except UnfitError as error:
        fix = "Use a reward model that was trained on such conversations."
        raise InputError(
            f"{reward_model.key}: {reward_model.spec.name} cannot read {source}: {error.args[0]}.\n  {fix}"
        ) from error


def merger_for(options: Preprocessing, base: ModelInfo, task: Task, longest_sample: int = 0) -> Merger:
    """Returns the Merger that makes the kind of Example that `task` needs, under the chosen chat template."""
    if task == Task.SCORED_PAIRS and is_bidirectional(base.config):
        if options.replaces_template or options.chat_template_args:
            raise InputError("preprocessing: an encoder takes no chat template.\n  Remove the chat template keys.")
        return EncoderRewardMerger(*_plain_parts(options, base))
    templates = _templates(options, base)
    _require_read(options.chat_template_args, "".join(templates))
    # A new token that the template does not write can only be meant for the data to spell out.
    tokens = Tokens(base.tokenizer, [new for new in options.new_special_tokens if new not in "".join(templates)])
    renderer: Renderer = PlainRenderer(tokens)
    if templates:
        renderer = ChatRenderer(tokens, templates[0], base.stop_ids, options.chat_template_args, templates[-1])
    if isinstance(renderer, ChatRenderer) and task != Task.SCORED_PAIRS:
        renderer.require_readable_answers()
    tokens.speed_up(renderer.marker_ids, renderer.sample)
    parts = tokens, renderer, options, _length_cap(options, base), getattr(base.text_config, "vocab_size", None)
    images = image_processor_for(options, base)
    if task in (Task.PROMPTS, Task.REWARDED):
        return PromptMerger(*parts, longest_sample, images=images)
    merger_type = {Task.ANSWERS: Merger, Task.SCORED_PAIRS: RewardMerger}.get(task, PreferenceMerger)
    return merger_type(*parts, images=images)


def image_processor_for(options: Preprocessing, base: ModelInfo) -> ImageProcessor | None:
    """Returns what turns images into the model's inputs, or None for a model that takes only text."""
    placeholder = placeholder_id(base.config)
    if placeholder is None:
        return None
    load = partial(load_processor, base.spec, base.config, base.key)
    return ImageProcessor(load, processor_digest(base.spec), placeholder, options.max_image_pixels)


def _templates(options: Preprocessing, base: ModelInfo) -> list[str]:
    """Returns the chat templates, if any. The first is for plain rows, and the last for rows with tools."""
    choice = CHATML_TOOLS if options.chat_template == "chatml_tools" else options.chat_template
    tokenizer = base.tokenizer
    if not isinstance(choice, Path):
        if choice != "auto" or not tokenizer.chat_template:
            return []
        templates = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])]
        if placeholder_id(base.config) is None:
            return templates
        # A processor adds BOS to a prompt that lacks it, where a tokenizer does not.
        return [_with_bos(template, tokenizer) for template in templates]
    try:
        template = choice.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{choice} cannot be read as UTF-8 text.\n  Check the file.") from error
    return [_with_bos(template, tokenizer)]


def _with_bos(template: str, tokenizer: Any) -> str:
    """Returns the template with the tokenizer's BOS at its start if it lacks one. Inference then gets it too."""
    bos = "".join(tokenizer.convert_ids_to_tokens(list(Tokens(tokenizer).leading_ids)))
    if not bos or "bos_token" in template or bos in template:
        return template
    return "{{ bos_token }}" + template


def _require_read(args: dict[str, Any], template: str) -> None:
    """Raises if chat_template_args has a name that the template never reads."""
    names = arguments(template)
    for name in args.keys() - names:
        fix = did_you_mean(name, names, cutoff=0.8) or "Remove it."
        cause = f"the chat template takes no {name}" if template else "there is no chat template"
        raise InputError(f"preprocessing.chat_template_args: {cause}.\n  {fix}")


def _length_cap(options: Preprocessing, base: ModelInfo) -> int | None:
    """Returns the length limit: the recipe's, or else the model's context. It raises if the recipe's is longer."""
    cap = options.global_max_sequence_length
    context = context_length(base.text_config)
    if cap and context and cap > context:
        cause = f"preprocessing.global_max_sequence_length: {cap:,} is more than the model's context."
        raise InputError(f"{cause}\n  Write {context} or less.")
    if isinstance(base.head, Embedder) and base.head.is_trained:  # it may have been trained on shorter texts
        usual = base.head.max_length or base.tokenizer.model_max_length
        return cap or min(usual, context or usual)
    if base.head and context and (is_bidirectional(base.config) or base.head != REWARD_HEAD):
        return cap or min(context, base.tokenizer.model_max_length)
    return cap or context
