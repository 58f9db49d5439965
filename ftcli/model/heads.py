"""Describes what a model gives if it writes no text: a classifier's logits, or a vector.

An embedding model's pooling and prompts are in the files of sentence-transformers, which are read and written here.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ftcli.disk.staging import json_object
from ftcli.errors import InputError, listing
from ftcli.model.carrying import base_file
from ftcli.model.structure import is_bidirectional
from ftcli.recipe.data import Task
from ftcli.recipe.models import BaseModel
from ftcli.recipe.trainers import Common, Embed, Pooling, Problem

PROBLEM_TYPES = {  # as a transformers config names them
    Problem.SINGLE_LABEL: "single_label_classification",
    Problem.MULTI_LABEL: "multi_label_classification",
    Problem.REGRESSION: "regression",
}
_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_OF_TRANSFORMER = "sentence_bert_config.json"
_POOLING_FOLDER = "1_Pooling"
_POOLINGS = {  # each has a mode in newer files, and a flag in older files
    Pooling.FIRST_TOKEN: ("cls", "pooling_mode_cls_token"),
    Pooling.MEAN: ("mean", "pooling_mode_mean_tokens"),
    Pooling.WEIGHTED_MEAN: ("weightedmean", "pooling_mode_weightedmean_tokens"),
    Pooling.LAST_TOKEN: ("lasttoken", "pooling_mode_lasttoken"),
}
_PASSAGE_PROMPTS = ("document", "passage", "corpus")


@dataclass(frozen=True)
class Classifier:
    """Describes transformers' sequence-classification head."""

    problem: Problem | None = None  # None for the one score of a reward model or a reranker
    labels: tuple[str, ...] = ()  # in the order of the outputs. A number has none
    ranks_passages: bool = False


@dataclass(frozen=True)
class Embedder:
    """Describes how a model with no output layer makes a text's vector."""

    pooling: Pooling = Pooling.AUTO
    prompts: dict[str, str] = field(default_factory=dict)  # by name, with "query" and "document" among them
    default_prompt: str | None = None  # the name of the prompt for a client that names none
    pools_prompt: bool = True
    normalises: bool = True
    max_length: int | None = None
    is_trained: bool = False  # the checkpoint is an embedding model already


Head = Classifier | Embedder
REWARD_HEAD = Classifier()


def head_for(trainer: Common) -> Head | None:
    """Returns the kind of head that a trainer needs, or None for a language model's. The details are added later."""
    heads: dict[Task, Head] = {
        Task.SCORED_PAIRS: REWARD_HEAD,
        Task.RANKED: Classifier(ranks_passages=True),
        Task.CLASSES: Classifier(Problem.AUTO),
        Task.EMBEDDED: Embedder(),
    }
    return heads.get(trainer.task)


def is_classifier(config: Any) -> bool:
    """Returns whether the checkpoint has a head that scores a sequence, as a reward model does."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def stored_head(spec: BaseModel, config: Any) -> Head | None:
    """Returns the head that a checkpoint was trained with, or None if it is a language model or a bare encoder."""
    if not is_classifier(config):
        is_embedder = base_file(spec, _MODULES) and _read(spec, _SETTINGS).get("model_type") != "CrossEncoder"
        return Embedder() if is_embedder else None
    if config.num_labels > 1 or config.problem_type == PROBLEM_TYPES[Problem.REGRESSION]:
        return stored_classes(config)
    marks = ("sentence_transformers", "sbert_ce_default_activation_function")
    return Classifier(ranks_passages=any(hasattr(config, mark) for mark in marks) or bool(base_file(spec, _MODULES)))


def stored_classes(config: Any) -> Classifier:
    """Returns the problem and the labels in a classifier's config."""
    if config.num_labels == 1:
        return Classifier(Problem.REGRESSION)
    is_multi_label = config.problem_type == PROBLEM_TYPES[Problem.MULTI_LABEL]
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    return Classifier(Problem.MULTI_LABEL if is_multi_label else Problem.SINGLE_LABEL, labels)


def config_settings(head: Head | None) -> dict[str, Any]:
    """Returns the settings of a transformers config that give a model this head."""
    if not isinstance(head, Classifier) or head.problem == Problem.AUTO:
        return {}
    if head.problem is None:
        return {"num_labels": 1}
    names = head.labels or ("score",)
    ids = {name: index for index, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": ids, "problem_type": PROBLEM_TYPES[head.problem]}


def _read(spec: BaseModel, name: str) -> dict[str, Any]:
    path = base_file(spec, name)
    return json_object(path) if path else {}


def read_embedder(spec: BaseModel, config: Any, options: Embed) -> Embedder:
    """Returns the base model's pooling and prompts, with those that the recipe gives in their place."""
    embedder = Embedder(Pooling.MEAN if is_bidirectional(config) else Pooling.LAST_TOKEN)
    if isinstance(stored_head(spec, config), Embedder):
        embedder = _stored_embedder(spec, options.pooling)
    if options.pooling != Pooling.AUTO:
        embedder = replace(embedder, pooling=options.pooling)

    stored = embedder.prompts
    usual = stored.get(embedder.default_prompt or "", "")
    query = stored.get("query", usual) if options.query_prompt is None else options.query_prompt
    passage = options.passage_prompt
    if passage is None:
        passage = next((stored[name] for name in _PASSAGE_PROMPTS if name in stored), usual)
    return replace(embedder, prompts=stored | {"query": query, "document": passage})


def _stored_embedder(spec: BaseModel, asked: Pooling) -> Embedder:
    """Reads the files of sentence-transformers. It raises for any step that ftcli would leave out."""
    listed = base_file(spec, _MODULES)
    assert listed is not None
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(listed.read_bytes())}
    of_transformer = _read(spec, _OF_TRANSFORMER)
    unknown = [f"a {name} module" for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    unknown += [name for name in ("do_lower_case", "query_length", "document_length") if of_transformer.get(name)]
    if "message" in of_transformer.get("modality_config", ()):
        unknown.append("a chat template")
    if unknown or "Pooling" not in modules:
        cause = f"base_model: {spec.name} makes its vectors with {listing(unknown) or 'no pooling'}, which ftcli lacks."
        raise InputError(f"{cause}\n  Give a model that only pools its hidden states.")

    settings = _read(spec, f"{modules['Pooling']}/config.json")
    used = settings.get("pooling_mode") or [name for name in settings if "pooling_mode_" in name and settings[name]]
    used = [used] if isinstance(used, str) else used
    pooling = next((kind for kind, names in _POOLINGS.items() if len(used) == 1 and used[0] in names), asked)
    if pooling == Pooling.AUTO:
        cause = f"base_model: {spec.name} pools by {listing(used)}, which ftcli lacks."
        raise InputError(f"{cause}\n  Choose another way in trainer.pooling, such as mean.")
    general = _read(spec, _SETTINGS)
    return Embedder(
        pooling=pooling,
        prompts={name: text or "" for name, text in (general.get("prompts") or {}).items()},
        default_prompt=general.get("default_prompt_name"),
        pools_prompt=settings.get("include_prompt", True),
        normalises="Normalize" in modules,
        max_length=of_transformer.get("max_seq_length"),
        is_trained=True,
    )


def write_embedder(embedder: Embedder, width: int, folder: Path) -> None:
    """Writes the files of sentence-transformers, in the older form that every release of it and llama.cpp read."""
    paths = {"Transformer": "", "Pooling": _POOLING_FOLDER}
    if embedder.normalises:
        paths["Normalize"] = "2_Normalize"
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    pooling: dict[str, Any] = {flag: kind == embedder.pooling for kind, (_, flag) in _POOLINGS.items()}
    pooling |= {"word_embedding_dimension": width, "include_prompt": embedder.pools_prompt}
    prompts = {"prompts": embedder.prompts, "default_prompt_name": embedder.default_prompt}
    files = {
        _MODULES: modules,
        f"{_POOLING_FOLDER}/config.json": pooling,
        _OF_TRANSFORMER: {"max_seq_length": embedder.max_length, "do_lower_case": False},
        _SETTINGS: prompts | {"similarity_fn_name": "cosine"},
    }
    (folder / _POOLING_FOLDER).mkdir(exist_ok=True)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
