"""Tries the export of a model that takes plain texts, in transformers and in llama-server.

That is a classifier, a reranker, an embedding model, or a reward model on an encoder.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

from ftcli.commands.export.logits import Logits, share_kept
from ftcli.commands.export.options import quoted
from ftcli.commands.export.probes import real_rows
from ftcli.commands.model_source import Model
from ftcli.data.encode.head_merging import EmbedMerger, TextMerger
from ftcli.data.example import SECOND_TEXT, TokenSequence
from ftcli.data.formats.columns import only_column
from ftcli.data.formats.conversation import LabelledText, Query
from ftcli.errors import InputError, RunError
from ftcli.model.heads import Classifier, Embedder
from ftcli.model.structure import is_bidirectional
from ftcli.recipe.trainers import Pooling
from ftcli.results import Proof
from ftcli.serving.llama_cpp import SERVER, LlamaServer, Metadata
from ftcli.serving.programs import SKIP_CHECK

_MADE_UP = (
    ("When does the next ferry leave?", "At 9:40 from the café pier, if the fog lifts."),
    ("Why was my card declined?", "Leaves turn yellow in autumn, as the tree takes back their chlorophyll."),
    ("How much are 72 rolls?", "At $0.75 each, they cost $54."),
)
_POOLINGS = {Pooling.MEAN: "mean", Pooling.FIRST_TOKEN: "cls", Pooling.LAST_TOKEN: "last"}  # as llama-server has them
_SERVER_ERROR = 0.02  # of an unquantised file's outputs, as a share of their size
_QUANTISED_ERROR = 0.5  # beyond this the server computes something else, and does not only round


class Sample(NamedTuple):
    """A text or a pair as a client sends it, with the sequence that training makes of it."""

    texts: tuple[str, ...]
    sequence: TokenSequence


def _samples(model: Model) -> list[Sample]:
    """Returns a few of the run's texts if their file is here, and some made-up texts."""
    merger = model.merger
    assert isinstance(merger, TextMerger)
    head = model.base.head
    rows = real_rows(model)
    given = [tuple(row.texts) for row in rows if isinstance(row, LabelledText)]
    given += [(row.text, row.passages[0]) for row in rows if isinstance(row, Query) and row.passages]
    takes_one_text = isinstance(head, Classifier) and head.problem and all(len(texts) == 1 for texts in given)
    given += [(text,) for pair in _MADE_UP for text in pair] if takes_one_text else _MADE_UP
    # A special token that is spelt out was kept as text, which no client does.
    given = [texts for texts in given if not any(map(merger.tokens.reserved.search, texts))]
    if not isinstance(merger, EmbedMerger):
        return [Sample(texts, merger.encode(*texts).sequence) for texts in given]
    queries = [Sample((merger.query_prompt + query,), merger.query(query).sequence) for query, _ in given]
    return queries + [Sample((merger.passage_prompt + text,), merger.passage(text).sequence) for _, text in given]


@dataclass(frozen=True)
class HeadProver:
    """Reads a head's outputs on fixed samples, and compares those of an export with the run's."""

    model: Model
    samples: Sequence[Sample]

    @classmethod
    def of(cls, model: Model) -> "HeadProver":
        return cls(model, _samples(model))

    def read(self, loaded: Any) -> Logits:
        """Returns a loaded model's outputs, in the form that a LogitReader gives."""
        return Logits(self.on_text(loaded), None)

    @torch.no_grad()
    def on_text(self, loaded: Any) -> Tensor:
        """Returns the stock model's logits or pooled vector for each sample, [samples, outputs]."""
        outputs = []
        for _, sequence in self.samples:
            inputs = {"input_ids": torch.tensor(sequence.ids[None], dtype=torch.int64)}
            if SECOND_TEXT in sequence.columns and is_bidirectional(loaded.config):
                inputs["token_type_ids"] = (torch.arange(len(sequence))[None] >= sequence.columns[SECOND_TEXT]).long()
            output = loaded.eval()(**inputs)[0][0]
            is_pooled = isinstance(self.model.base.head, Embedder)
            outputs.append(F.normalize(torch.tensor(sequence.weights) @ output, dim=0) if is_pooled else output)
        return torch.stack(outputs)

    def in_transformers(self, folder: Path, difference: float) -> Proof:
        """Tries the folder's tokenizer, which a pipeline and sentence-transformers go by. It raises if that differs."""
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.model.base.spec.trust_remote_code)
        for texts, sequence in self.samples:
            if tokenizer(*texts, truncation=True)["input_ids"] != sequence.ids.tolist():
                cause = f"transformers makes other tokens of {quoted(' '.join(texts)[:80])} than training did."
                raise RunError(f"{cause}\n  {SKIP_CHECK}")
        count = len(self.samples)
        return {"program": "transformers", "chats": count, "same_tokens": count, "difference": difference}

    def in_llama_server(self, server: LlamaServer, before: Tensor | None, tuned: Tensor, is_quantised: bool) -> Proof:
        """Compares the server's vectors or scores with the run's. It raises if they differ by more than rounding."""
        outputs, counts = zip(*(server.output(sample.texts) for sample in self.samples), strict=True)
        same_tokens = sum(count == len(sample.sequence) for count, sample in zip(counts, self.samples, strict=True))
        served = torch.tensor(outputs)
        error = float((served - tuned).norm() / tuned.norm().clamp(min=len(tuned) ** 0.5))
        if not error <= (_QUANTISED_ERROR if is_quantised else _SERVER_ERROR):
            fix = "Choose a finer --quantize, or serve" if is_quantised else "Serve"
            raise RunError(f"In {SERVER}, the outputs are {error:.0%} from the run's.\n  {fix} --format transformers.")
        difference = float((served - tuned).abs().max())
        proof: Proof = {"program": SERVER, "chats": len(tuned), "same_tokens": same_tokens, "difference": difference}
        if before is not None:
            proof["kept"] = share_kept(before, tuned, served)
        return proof


def server_flags(model: Model) -> list[str]:
    """Returns llama-server's flags for this kind of model. It raises if llama.cpp does not serve the kind rightly."""
    head = model.base.head
    fix = "Leave the flag out, and serve the export with transformers or sentence-transformers."
    if isinstance(head, Embedder):
        if head.pooling not in _POOLINGS or (not head.pools_prompt and any(head.prompts.values())):
            raise InputError(f"--format gguf: llama.cpp cannot pool the tokens as this model does.\n  {fix}")
        return ["--embeddings", "--pooling", _POOLINGS[head.pooling]]
    assert isinstance(head, Classifier)
    if not head.ranks_passages:
        raise InputError(f"--format gguf: llama.cpp does not serve {model.stored.kind}.\n  {fix}")
    config = model.base.config
    # Of BERT, llama.cpp leaves out the pooler and the token types. Of ModernBERT, it always takes the mean.
    is_pooled_alike = config.model_type == "modernbert" and config.classifier_pooling == "mean"
    if config.model_type not in ("roberta", "xlm-roberta") and not is_pooled_alike:
        raise InputError(
            f"--format gguf: llama.cpp does not compute this {config.model_type} reranker's head.\n  {fix}"
        )
    return ["--reranking"]


def token_settings(model: Model) -> Metadata:
    """Returns what tells llama.cpp to put the same tokens around a decoder's text as training did."""
    if is_bidirectional(model.base.config):
        return Metadata({}, [])
    tokenizer = model.base.tokenizer
    ids = tokenizer.encode("a")
    values = {
        "tokenizer.ggml.add_bos_token": ids[0] == tokenizer.bos_token_id,
        "tokenizer.ggml.add_eos_token": ids[-1] in tokenizer.all_special_ids,
        "tokenizer.ggml.eos_token_id": ids[-1] if ids[-1] in tokenizer.all_special_ids else tokenizer.eos_token_id,
    }
    return Metadata({key: value for key, value in values.items() if value is not None}, [])


def write_tokenizer_for_converter(model: Model, folder: Path) -> None:
    """Takes the end token out of a decoder's tokenizer in `folder`. `token_settings` has llama.cpp put it back.

    llama.cpp's converter knows a tokenizer by the tokens of a sample text, which must be those of the language model.
    """
    if is_bidirectional(model.base.config):
        return
    tokenizer = deepcopy(model.base.tokenizer)
    tokenizer.add_bos_token = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    tokenizer.add_eos_token = False
    tokenizer.save_pretrained(folder)


def client_needs(model: Model) -> list[str]:
    """Lists what a client must put around its texts."""
    source = model.stored.chat_sources[0]
    needs = []
    for key in ("prompt", "second_text", "query", "positive", "passages"):
        text = getattr(source, key)
        if text and not only_column(text):
            needs.append(f"Its {key.replace('_', ' ')} as {quoted(text)}")
    if isinstance(model.merger, EmbedMerger):
        prompts = {"query": model.merger.query_prompt, "passage": model.merger.passage_prompt}
        for kind, prompt in prompts.items():
            if prompt:
                needs.append(f"{quoted(prompt)} before each {kind}, unless sentence-transformers adds it")
    return needs
