"""Trains a list of cases on one group of ranks, so that they share the cost of starting it."""

import faulthandler
import gc
import json
import sys
import traceback
from pathlib import Path

import torch

from ftcli import builder
from ftcli.engines import deepspeed
from ftcli.engines.launch import follow_launcher
from ftcli.engines.ranks import join
from ftcli.errors import FtcliError
from ftcli.model import head
from ftcli.observer import Observer
from ftcli.recipe.load import load_recipe
from ftcli.run.resume import Request
from ftcli.run.stopping import StopRequest


class StopAfter(Observer):
    """Acts as a signal would that reaches one rank during a step."""

    def __init__(self, step):
        self.step, self.request = step, StopRequest()

    def metrics(self, line, total_steps):
        if line["step"] == self.step:
            self.request.number = 15


def run_case(ranks, recipe, overrides, stop_after=None):
    observer = StopAfter(stop_after if ranks.rank == ranks.size - 1 else None)
    return builder.train(load_recipe(Path(recipe), overrides), Request(), ranks, observer.request, observer)


def main(cases):
    follow_launcher()
    deepspeed.SHARD_ABOVE = 0  # or nothing in a tiny model would really be sharded
    head.CHUNK_LOGITS, head.CHUNK_ROWS_AT_LEAST = 1, 3  # ranks then have different numbers of chunks
    held, make_engine = [], builder._engine

    def spy(recipe, scorer, ranks):
        held.append(sum(p.numel() for p in scorer.parameters() if not p.is_meta))
        return make_engine(recipe, scorer, ranks)

    builder._engine = spy
    deepspeed._import_deepspeed()
    gc.freeze()  # DeepSpeed collects garbage many times a run, and would go through every imported object
    with join(sharded=True) as ranks:
        for case in cases:
            faulthandler.dump_traceback_later(180, exit=True)  # ranks that disagree wait for each other
            report = {"error": None}
            try:
                run_case(ranks, case["recipe"], case["overrides"], case.get("stop_after"))
            except Exception as error:
                if not (case.get("fails") and isinstance(error, FtcliError)):
                    sys.exit(f"{case}\n{traceback.format_exc()}")
                report["error"] = str(error)
            reports = ranks.gather(report | {"loaded": held[-1]})
            if ranks.first:
                Path(case["report"]).write_text(json.dumps(reports))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(json.loads(Path(sys.argv[1]).read_text()))
