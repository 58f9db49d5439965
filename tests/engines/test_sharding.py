"""The parts of the engines that one process can show."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from scoring import scorer_of
from toys import save_model, tiny_model
from transformers import AutoModelForCausalLM

from ftcli.engines import ddp
from ftcli.engines.ranks import slice_of_rows
from ftcli.model.base import open_base
from ftcli.model.rank_shards import load_rank_shards
from ftcli.recipe.models import BaseModel
from ftcli.training.runner import ModelRunner


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rank_loads_its_own_rows_of_a_bf16_checkpoint_and_no_others(tmp_path, family, dtype):
    folder = save_model(tiny_model(family).bfloat16(), tmp_path)
    own = partial(slice_of_rows, rank=1, size=2)
    model = load_rank_shards(open_base(BaseModel(name=str(folder))), dtype, own)
    for name, whole in AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).named_parameters():
        expected = whole.detach().clone()
        if ".layers." in name and whole.ndim > 1:
            expected[: -(-len(whole) // 2)] = 0
        found = model.get_parameter(name)
        assert found.dtype == dtype and torch.equal(found, expected), name


def test_buckets_set_off_during_the_last_backward_pass_and_no_earlier_one(monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    events = []
    done = SimpleNamespace(wait=lambda: None)
    monkeypatch.setattr(ddp, "BUCKET", 4)
    monkeypatch.setattr(ddp.dist, "all_reduce", lambda flat, async_op: events.append("sent") or done)
    sender = ddp.Reducer(list(model.parameters()))
    model[0].weight.register_hook(lambda _: events.append("first layer"))
    model(torch.ones(2)).sum().backward()
    sender.expect_last_pass()
    model(torch.ones(2)).sum().backward()
    sender.finish()
    assert events == ["first layer", "sent", "sent", "first layer", "sent"]


def test_a_rank_joins_the_reduction_before_it_asks_whether_all_had_memory():
    """Under NCCL a rank may be held up in a reduction that it has begun, and so could not answer."""
    events = []
    ranks = SimpleNamespace(gather=lambda value: events.append("asked") or [value])
    runner = ModelRunner(scorer_of(tiny_model()), None, ranks, lockstep=False, packer=None)
    for work in (list, partial(torch.empty, 1 << 60, dtype=torch.uint8)):
        runner.fits_everywhere(work, lambda: events.append("reduced"))
    assert events == ["reduced", "asked"] * 2
