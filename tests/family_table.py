"""Trains, samples from and exports a tiny model of each family, and compares each with stock transformers and peft.

PYTHONPATH=tests python tests/family_table.py           rewrites the table in docs/reference/families.md
PYTHONPATH=tests python tests/family_table.py NAME...   prints those families' rows
"""

import json
import os
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import conftest
import torch
import transformers
from families import auto_class, causal_families, shrunk_model
from peft import PeftModel
from toys import assert_same_tensors, save_model, stock_loss
from typer.testing import CliRunner

from ftcli.cli.app import app
from ftcli.generation.local import LocalGenerator
from ftcli.model.structure import expert_weights
from ftcli.recipe.trainers import Sft
from ftcli.training.step import Stepper

PAGE = Path(__file__).parent.parent / "docs/reference/families.md"
HEAD = ["Family", "Path", "Sampler", "Training", "Sampling", "Export", "Muon", "MuonClip", "Reward"]
PATHS = {"tree": "tree", "shared": "shared rows", "padded": "padded", "single": "single rows"}
SAMPLERS = {"sample_with_cache": "ftcli", "sample_with_generate": "generate", "sample_without_cache": "no cache"}
# Long enough to be a trunk for token mixers, and to reach beyond every window.
SYSTEM = "The parcel left the depot on Monday, and nobody has seen it since. Answer briefly."
REWARD = "def total(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]\n"
SAMPLED = ["trainer.group_size=3", "trainer.rewards=[rewards.py:total]", "trainer.sampling.max_new_tokens=5"]
TRAINERS = {
    "sft": ["data.prompt={prompt}", "data.completion={chosen}"],
    "dpo": ["trainer.type=dpo", "trainer.beta=0.5"],
    "grpo": ["trainer.type=grpo", "data.prompt={prompt}", *SAMPLED],
}


class RefusedError(Exception):
    """ftcli said why it cannot do this."""


class Trial:
    """One family's tiny model in a project of its own. The working directory must be `folder`."""

    def __init__(self, family, folder, **changes):
        self.base = save_model(shrunk_model(family, **changes), folder / "base")
        self.auto_class = auto_class(family)
        self.samples = []
        self.project = conftest.Project(folder, self.base)
        self.project.write_rows(
            [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in conftest.JUDGED]
        )
        (folder / "rewards.py").write_text(REWARD)
        self.project.recipe["data"] = {"train": "rows.jsonl", "system": SYSTEM}
        self.project.recipe["trainer"] |= {"max_steps": 1, "save_dtype": "fp32"}
        sgd = {"type": "sgd", "learning_rate": 1, "schedule": "constant", "warmup": 0, "max_grad_norm": None}
        self.project.recipe["optimizer"] = sgd | {"weight_decay": 0}

    def stock(self, folder=None):
        capped = getattr(transformers.AutoConfig.from_pretrained(self.base), "attn_logit_softcapping", None)
        options = {"attn_implementation": "eager"} if capped else {}
        model = self.auto_class.from_pretrained(folder or self.base, dtype=torch.float32, **options).eval()
        if hasattr(model.config, "rescale_every"):  # or RWKV would change its weights, and so their gradients
            model.config.rescale_every = 0
        return model

    def run(self, *arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        if result.exit_code:
            raise (RefusedError if result.exit_code == 2 else RuntimeError)(result.output[-400:]) from result.exception
        return result

    def train(self, *settings):
        """The step's examples, and any samples with their prompts. Dropout is off, as it is in the stock model."""
        seen = {"samples": []}
        train, sample = Stepper.train, LocalGenerator._sample

        def spied_train(stepper, step, terms, rate):
            seen["examples"] = terms[0].examples
            return train(stepper, step, terms, rate)

        def spied_sample(sampler, prompts, options):
            samples = sample(sampler, prompts, options)
            seen["samples"] += zip((p.ids for p in prompts for _ in p.seeds), samples, strict=True)
            self.sampler = SAMPLERS[sampler.method.__name__]
            return samples

        with (
            patch.object(Stepper, "train", spied_train),
            patch.object(LocalGenerator, "_sample", spied_sample),
            patch.object(Sft, "has_dropout", False),
        ):
            self.said = self.run("train", self.project.save(), *settings, "--overwrite").stderr
        self.samples = seen["samples"] or self.samples
        return seen["examples"]

    def check_training(self, trainer):
        """A step of plain SGD at a rate of 1 moves the weights by their gradient."""
        examples = self.train(*TRAINERS[trainer])
        stock = self.stock()
        drawn = sum(len(sample.ids) for _, sample in self.samples)
        loss = {"sft": stock_loss, "dpo": dpo_loss, "grpo": partial(grpo_loss, drawn)}[trainer](stock, examples)
        loss.backward()
        assert abs(self.project.metrics()[0]["loss"] - loss.item()) <= 1e-5 * max(1, abs(loss.item()))
        trained = dict(self.stock(self.project.output / "model").named_parameters())
        expected = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
        moved = {name: (stock.get_parameter(name) - trained[name]).detach() for name in expected}
        assert_same_tensors(moved, expected, 1e-4)

    @torch.no_grad()
    def check_sampling(self):
        """Each token of grpo's samples was drawn with the probability that the stock model gives it."""
        stock = self.stock()
        assert self.samples
        for prompt, sample in self.samples:
            expected = log_probs(stock, [*prompt, *sample.ids])[-len(sample.ids) :]
            assert torch.allclose(torch.tensor(sample.log_probs), expected, atol=1e-3)

    def check_export(self):
        """The merged model equals the adapter as stock peft loads it, and is not the base."""
        experts = bool(expert_weights(self.stock()))
        self.train(*TRAINERS["sft"], f"adapter={{r: 2, experts: {experts}}}", "optimizer.learning_rate=0.05")
        self.run("export", self.project.output, "-o", "merged", "--overwrite")
        adapted = PeftModel.from_pretrained(self.stock(), self.project.output / "model").eval()
        with torch.no_grad():
            base, expected, found = (log_probs(m, range(5, 45)) for m in (self.stock(), adapted, self.stock("merged")))
        assert (found - expected).norm() <= 0.01 * (base - expected).norm() and not torch.equal(base, expected)

    def check_optimizer(self, name):
        self.train(*TRAINERS["sft"], f"optimizer={{type: {name}}}")


def log_probs(model, ids):
    ids = torch.tensor(list(map(int, ids)))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def total(model, sequence):
    return (log_probs(model, sequence.ids) * torch.tensor(sequence.weights[1:])).sum()


def dpo_loss(model, pairs):
    """At the first step, the reference is the model itself."""
    leads = torch.stack([total(model, pair.sequences[0]) - total(model, pair.sequences[1]) for pair in pairs])
    return -torch.nn.functional.logsigmoid(0.5 * (leads - leads.detach())).mean()


def grpo_loss(drawn_tokens, model, samples):
    """At the first update, each token's ratio is 1. Samples without an advantage count only in the divisor."""
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    losses = []
    for sequence in sequences:
        drawn = log_probs(model, sequence.ids)[-sequence.targets :]
        losses.append(-sequence.columns["advantage"] * (drawn - drawn.detach()).exp().sum())
    return sum(losses) / drawn_tokens


def row_of(family):
    """None if the family does not build as a tiny model."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def outcome(passed, *checks):
        try:
            for check in checks:
                check()
        except RefusedError as error:
            print(f"{family}: refused: {' '.join(str(error).split())[-200:]}", file=sys.stderr)
            return "refused"
        except Exception as error:
            print(f"{family}: {''.join(traceback.format_exception(error, limit=-3))}", file=sys.stderr)
            return "DIFFERS" if isinstance(error, AssertionError) else "FAILS"
        return passed

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["FTCLI_CACHE"] = f"{folder}/cache"
        try:
            trial = Trial(family, Path(folder))
            log_probs(trial.stock(), range(5, 45))
        except Exception:
            return None
        if (
            training := outcome("equal", *(lambda name=name: trial.check_training(name) for name in TRAINERS))
        ) != "equal":
            return [family, "", "", training, *[""] * 5]
        layout = json.loads(Path("run/run.json").read_text())["layout"]
        cells = [PATHS[layout], trial.sampler, training, outcome("equal", trial.check_sampling)]
        cells.append(outcome("equal", trial.check_export))
        cells += [outcome("runs", lambda name=name: trial.check_optimizer(name)) for name in ("muon", "muon_clip")]
        return [family, *cells, outcome("runs", lambda: trial.train("trainer.type=reward"))]


def main(families):
    names = families or causal_families()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        found = {}
        for name, row in zip(names, pool.map(row_of, names), strict=True):
            found[name] = row
            print(*row or [name, "does not build"], file=sys.stderr, flush=True)
    rows = [row for row in found.values() if row]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in [HEAD, ["---"] * len(HEAD), *rows])
    if families:
        print(table, [name for name in names if not found[name]])
        return
    counts = [f"{sum(row[1] == path for row in rows)} {path}" for path in PATHS.values()]
    counts.append(f"{sum(row[3] == 'refused' for row in rows)} refused")
    summary = f"transformers {transformers.__version__}, {len(rows)} families: {', '.join(counts)}."
    unbuilt = f"Not built as tiny models: {', '.join(name for name in names if not found[name])}."
    before = PAGE.read_text().partition("## Every family")[0]
    PAGE.write_text(f"{before}## Every family\n\n{summary}\n{unbuilt}\n\n{table}")


if __name__ == "__main__":
    main(sys.argv[1:])
