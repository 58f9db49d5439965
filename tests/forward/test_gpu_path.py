"""What runs on CUDA: all that a CPU can show of it, and then tests that need a GPU."""

import copy
import json

import numpy as np
import pytest
import torch
from attention_reference import dense, written_out
from conftest import JUDGED, REWARDS
from hypothesis import given
from hypothesis import strategies as st
from scoring import scorer_of
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from toys import assert_same_tensors, example, gradients, stock_loss, tiny_model, uneven_examples

from ftcli import api
from ftcli.build.runner import describe
from ftcli.data.packing import Packer, tree_batch
from ftcli.forward.attention import flex
from ftcli.forward.attention.window import Window
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.runner import ModelRunner
from ftcli.training.step import Stepper
from tests.forward.test_families import assert_matches_stock, checked, with_lora

CPU = torch.device("cpu")
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 5, 127, 128, 300])), min_size=1, max_size=3)


def needs_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")(test))


def block_mask(batch, window):
    mask = flex.tree_mask(batch.positions, batch.ends, window, CPU)
    return mask.block_mask(len(mask.ends))


@given(
    st.lists(RUNS, min_size=1, max_size=4),
    st.sampled_from(
        [None, None, *(Window(size, is_chunked) for size in (3, 128, 260) for is_chunked in (False, True))]
    ),
)
@pytest.mark.slow
def test_the_block_mask_shows_each_token_its_own_prefix(shapes, window):
    rows = [[token for token, count in runs for _ in range(count)] for runs in shapes]
    batch = tree_batch([example(row) for row in rows])
    found, size = dense(block_mask(batch, window)), len(batch.ends)
    assert torch.equal(found, dense(block_mask(batch, window), transposed=True))
    expected, path = torch.eye(len(found), dtype=torch.bool), []
    for token, position in enumerate(batch.positions):
        path = [*path[:position], token]
        reach = size if not window else position % window.size + 1 if window.is_chunked else window.size
        expected[token, path[-reach:]] = True
    assert torch.equal(found, expected) and len(found) == max(256, size + -size % flex.BLOCK)


def test_rows_that_share_nothing_get_only_their_own_blocks():
    batch = tree_batch([example([token] * 256) for token in range(16)])
    mask = block_mask(batch, None)
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (32, 16)


@torch.no_grad()
@pytest.mark.slow
def test_the_compiled_kernel_gives_the_stock_loss(monkeypatch):
    """With grouped keys, a soft-cap and a window, over several blocks. A CPU's has no backward pass."""
    compiled = torch.no_grad()(torch.compile(flex_attention, dynamic=False, fullgraph=True))

    def kernel(*given, kernel_options):
        return compiled(*(x.detach().contiguous() for x in given[:3]), *given[3:])

    use_kernel(monkeypatch, kernel)
    monkeypatch.setattr(flex, "_of_any_length", lambda tensor, *_: tensor)
    model = tiny_model("gemma2", layer_types=["sliding_attention"] * 2, sliding_window=270, head_dim=16)
    model.set_attn_implementation("eager")
    shared, tails = list(range(4, 304)), np.random.RandomState(0).randint(4, 400, (2, 100)).tolist()
    rows = [example(shared + tail) for tail in tails]
    expected, scorer = stock_loss(model, rows), scorer_of(model, more=["chunked_head", "flex"])
    found = CrossEntropy().sums(scorer, tree_batch(rows))["loss"] / CrossEntropy().count(rows)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)


def use_kernel(monkeypatch, kernel):
    monkeypatch.setattr(flex, "suits", lambda device: True)
    monkeypatch.setattr(flex, "kernel", lambda: flex._attention)
    monkeypatch.setattr(flex, "flex_attention", kernel)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mistral"])
@pytest.mark.slow_after(1)
def test_with_a_right_kernel_it_is_chosen_and_gives_the_stock_gradients(monkeypatch, family):
    use_kernel(monkeypatch, written_out)
    (model := tiny_model(family)).set_attn_implementation("eager")
    stock = copy.deepcopy(model)
    scorer, report = checked(model, allows_gpu_attention=True)
    assert "flex" in report.enabled and not report.faults
    assert_matches_stock(scorer, stock)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda q, k, *rest, **more: written_out(q, (k + k.detach()) / 2, *rest, **more), "its gradient differs"),
        (lambda *given, **more: written_out(*given, **more) * 1.01, "its result differs"),
        (lambda *given, **more: 1 / 0, "it fails"),
    ],
)
def test_a_wrong_kernel_falls_back_to_attention_by_subtree(monkeypatch, kernel, words):
    use_kernel(monkeypatch, kernel)
    scorer, report = checked(tiny_model(), allows_gpu_attention=True)
    assert set(report.faults) == {"flex"} and words in describe(report)
    assert_matches_stock(scorer, tiny_model())
    assert not checked(tiny_model())[1].faults


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("fails_at", [1, 2, 7])
@pytest.mark.slow_after(1)
def test_a_kernel_that_fails_in_a_later_step_is_left_with_a_warning(project, monkeypatch, recompute, fails_at):
    """In a pass's first layer, in its second, and in a later step."""
    settings, layers, train = [f"trainer.activation_checkpointing={recompute}", "adapter.r=2"], [], Stepper.train
    project.run("train", *settings, "output_dir=plain")

    def failing(*given, **more):
        if torch._C._current_graph_task_id() < 0:  # not while a layer is recomputed
            layers.append(None)
            if len(layers) == fails_at:
                raise RuntimeError("No valid triton configs")
        return written_out(*given, **more)

    def train_with_failing_kernel(*given):
        monkeypatch.setattr(flex, "flex_attention", failing)
        return train(*given)

    use_kernel(monkeypatch, written_out)
    monkeypatch.setattr(Stepper, "train", train_with_failing_kernel)
    said = project.run("train", *settings, "trainer.micro_batch_tokens=60").stderr
    assert "through FlexAttention" in said and said.count("Attention by flex failed (No valid triton configs)") == 1
    assert len(layers) == fails_at
    for key in ("loss", "grad_norm"):
        found, expected = ([line[key] for line in project.metrics(output=project.folder / n)] for n in ("run", "plain"))
        assert found == pytest.approx(expected, 1e-5)


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        assert name not in ("_local_scalar_dense", "nonzero", "equal", "masked_select") and not by_mask, name
        return function(*args, **(kwargs or {}))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "trainer",
    [
        "{type: sft}",
        "{type: dpo}",
        "{type: kto}",
        "{type: reward}",
        "{type: gkd, teacher: BASE, on_policy: 0}",
        "{type: grpo, rewards: [rewards.py:even], beta: 0.1, chord: {phi: true}, sampling: {max_new_tokens: 3}}",
    ],
)
@pytest.mark.slow_after(1)
def test_nothing_is_read_back_between_a_steps_micro_batches(project, monkeypatch, llama_folder, trainer):
    """On CUDA, torch's own check finds waits of every kind, in copies too."""
    own, seen = ModelRunner.micro_batches, []

    def watched(self, *given):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error" if seen else "default")  # the first pass compiles
        try:
            with monkeypatch.context() as patch, NoWaiting() if self.ranks.device == CPU else torch.device("cpu"):
                for name in ("tolist", "numpy") * (self.ranks.device == CPU):
                    patch.setattr(torch.Tensor, name, lambda _: pytest.fail("a tensor was read"))
                yield from own(self, *given)
        finally:
            seen.append(given)
            if torch.cuda.is_available():
                torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(ModelRunner, "micro_batches", watched)
    (project.folder / "rewards.py").write_text(REWARDS)
    project.write_rows([row | {"answer": row["chosen"]} for row in JUDGED])
    project.recipe |= {"data": {"train": "rows.jsonl"}, "adapter": {"r": 2}, "engine": {"processes": 1}}
    options = ["trainer.max_steps=2", "trainer.batch_size=3", "trainer.micro_batch_tokens=60", "engine.attention=sdpa"]
    project.run("train", f"trainer={trainer}".replace("BASE", str(llama_folder)), *options)
    assert len(seen) >= 2


def test_tf32_is_an_error_where_it_would_do_nothing(project):
    assert "trainer.tf32" in project.run("validate", "trainer={tf32: true, precision: bf16}", status=2).stderr
    if not torch.cuda.is_available():
        assert "has no TF32" in project.run("train", "trainer.tf32=true", status=2).stderr


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "mistral"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_on_a_gpu_flex_attention_gives_the_stock_loss_and_gradients(family, dtype, tolerance):
    (model := tiny_model(family, head_dim=32)).set_attn_implementation("eager")
    stock, rows = copy.deepcopy(with_lora(model)), uneven_examples()
    (expected := stock_loss(stock, rows)).backward()
    scorer, report = checked(model.cuda(), dtype, allows_gpu_attention=True)
    assert "flex" in report.enabled and not report.warnings
    loss = CrossEntropy().sums(scorer, Packer("tree", 999).batch(rows))["loss"] / CrossEntropy().count(rows)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), tolerance)
    assert_same_tensors({name: grad.cpu() for name, grad in gradients(model).items()}, gradients(stock), tolerance)


@needs_gpu
@pytest.mark.parametrize("option", ["trainer.tf32=true", "engine.compile=true", "trainer.precision=bf16"])
def test_on_a_gpu_each_speed_up_stays_near_plain_fp32(project, option):
    project.recipe["engine"] = {"processes": 1}
    plain, fast = (json.loads(project.run("train", "--json", "--overwrite", *more).stdout) for more in ([], [option]))
    assert project.state()["device"] == "cuda" and fast["loss"] == pytest.approx(plain["loss"], 1e-2)


@needs_gpu
@pytest.mark.parametrize("trainer", ["sft", "dpo"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "deepspeed"])
def test_on_all_the_gpus_each_engine_gives_the_cpus_steps(project, monkeypatch, engine, trainer):
    if trainer == "dpo":
        project.write_rows(JUDGED)
        project.recipe |= {"data": {"train": "rows.jsonl"}, "adapter": {"r": 2}}
    settings = [f"trainer.type={trainer}", "optimizer={type: sgd, learning_rate: 0.1}"]
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    api.train(project.save(), [*settings, f"engine.type={engine}"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    api.train(project.save(), [*settings, "output_dir=cpu"])
    for key in ("loss", "grad_norm"):
        found, expected = ([line[key] for line in project.metrics(output=project.folder / n)] for n in ("run", "cpu"))
        assert found == pytest.approx(expected, 1e-3)
    assert project.state()["device"] == "cuda"
