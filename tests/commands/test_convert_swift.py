"""`init --from` on ms-swift's scripts, configs and args.json."""

import json
from pathlib import Path

import pytest
from test_convert import Warnings, files, texts  # noqa: F401

from ftcli import InputError, init, validate
from ftcli.commands.init.convert.ledger import Unresolved
from ftcli.commands.init.convert.shell import read_commands
from ftcli.recipe.load import flattened

pytestmark = pytest.mark.usefixtures("rows")

SCRIPT = """#!/bin/bash
# It's the weekly run.
gpus=2
export WANDB_API_KEY=s3cret
NPROC_PER_NODE=$gpus CUDA_VISIBLE_DEVICES=0,1 \\
swift sft \\
    --model LLM-Research/Llama-3.2-1B-Instruct \\
    --dataset 'ten.jsonl#4' "alpaca.jsonl#6" \\
    --gradient_accumulation_steps $(expr 12 / $gpus) \\
    --split_dataset_ratio=0.2 --save_steps 7 --deepspeed zero2_offload \\
    --output_dir "out/$(date +%F)" --hub_token s3cret > train.log 2>&1
swift infer --adapters out
"""
SFT = "swift sft --model Qwen/a --max_length 99 --dataset "
RLHF = "swift rlhf --model Qwen/a --max_length 99 --dataset "
GRPO = RLHF + "ten.jsonl --rlhf_type grpo --per_device_train_batch_size 16 --reward_funcs format "


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


ROWS = {
    "pairs.jsonl": [{"messages": turns("Hi", "one", "So", "two"), "rejected_response": "six"}],
    "turns.jsonl": [{"messages": turns("Hi", "one", "So", "two")}],
    "documents.jsonl": [{"messages": [{"role": "assistant", "content": "one two"}]}],
    "named.jsonl": [{"ask": "Hi", "context": "six", "targets": ["one", "two"]}],
    "some.jsonl": [{"query": "Hi", "response": "one", "system": system} for system in ("", "Be kind.")],
    "weighted.jsonl": [{"messages": [*turns("Hi"), {"role": "assistant", "content": "one", "weight": 0}]}],
    "functions.jsonl": [{"messages": turns("Hi", "one"), "functions": [{"name": "add"}]}],
    "clips.jsonl": [{"messages": turns("Hi", "one"), "videos": ["a.mp4"]}],
}


@pytest.fixture
def rows(files):  # noqa: F811
    for name, listed in ROWS.items():
        files.write_rows(listed, name)


def converted(text, name="train.sh", data=None, **options):
    Path(name).write_bytes(text.encode())
    return init(data, config=name, overwrite=True, **options)


def assert_has(path, expected):
    found = flattened(validate(path))
    wanted = dict(pair.split("=") for pair in expected.split())
    assert {key: str(found[key]) for key in wanted} == wanted


@pytest.mark.parametrize("text", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")], ids=["unix", "windows"])
def test_a_script_gets_the_defaults_the_batch_and_the_hubs_id_and_keeps_no_secret(text):
    warnings = Warnings()
    path = converted(text, observer=warnings)
    assert_has(
        path,
        "base_model.name=meta-llama/Llama-3.2-1B-Instruct trainer.batch_size=12 trainer.epochs=3.0 adapter.r=8 "
        "adapter.alpha=32.0 adapter.dropout=0.05 optimizer.learning_rate=0.0001 optimizer.weight_decay=0.1 "
        "data.train.0.limit=4 data.train.1.weight=3.0 data.eval.hold_out=0.2 trainer.eval_every=7 "
        "preprocessing.overflow=drop engine.zero_stage=2 engine.offload=optimizer",
    )
    assert list(validate(path).optimizer.betas) == [0.9, 0.95]
    assert "ENV.WANDB_API_KEY" in path.read_text()
    assert "s3cret" not in path.read_text() + warnings.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("""a=1; run '$a' "$a b" \\$a x#y # z""", ["$a", "1 b", "$a", "x#y"]),
        ("a='--b  c'\nrun $a \"$a\" ''", ["--b", "c", "--b  c", ""]),
        ('a=2\nrun ${b:-${c:-x$a}/y} $((a * (3 + 1))) "$@"', ["x2/y", "8"]),
        ('a=1\na+=2\na=3 run $a "x\\\ny\\n"', ["12", "xy\\n"]),
        ("cat <<END\nit's\nEND\nrun a | tee log", ["a"]),
        ("a=1\nif b; then a=2; fi\nrun $a --c=$(d)", [Unresolved("line 3"), "--c", Unresolved("line 3")]),
        ("a=1\n[ -f b ] && a=2\nrun $a", [Unresolved("line 3")]),
    ],
)
def test_a_commands_words_are_those_that_the_shell_would_give(text, words):
    Path("a.sh").write_text(text)
    assert [command.words[1:] for command in read_commands(Path("a.sh")) if command.words[0] == "run"] == [words]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SFT + "ten.jsonl --per_device_train_batch_size 3", "trainer.batch_size=18"),
        ("NPROC_PER_NODE=4\n" + SFT + "ten.jsonl --gradient_accumulation_steps 1", "trainer.batch_size=1"),
        (
            "torchrun --nproc_per_node=4 --nnodes 2 swift/cli/sft.py"
            + SFT[9:]
            + "ten.jsonl --sequence_parallel_size 2",
            "trainer.batch_size=8 engine.sequence_parallel=2",
        ),
        (
            SFT + "ten.jsonl --tuner_type full --torch_dtype float32",
            "optimizer.learning_rate=1e-05 trainer.precision=fp16",
        ),
        (SFT + "ten.jsonl --val_dataset ten.jsonl#2 --save_strategy epoch", "data.eval.first=2 data.train.first=None"),
        (SFT + "HF::a/b:en#5", "data.train.path=a/b data.train.config=en data.train.limit=5"),
        (
            "MAX_PIXELS=4096 " + SFT + "AI-ModelScope/LaTeX_OCR --freeze_aligner false",
            "data.train.path=linxy/LaTeX_OCR preprocessing.max_image_pixels=4096 trainer.train_vision=projector",
        ),
        (RLHF + "pairs.jsonl --rlhf_type simpo", "trainer.beta=2.0 trainer.target_margin=1.0 trainer.sft_weight=1.0"),
        (
            RLHF + "ten.jsonl --rlhf_type gkd --teacher_model Qwen/b",
            "trainer.temperature=0.9 trainer.sampling.temperature=0.9 preprocessing.train_on=last_answer",
        ),
        (
            GRPO + "accuracy --reward_weights 1 2 --steps_per_generation 2 --dynamic_sample --max_new_tokens 20",
            "trainer.batch_size=4 trainer.beta=0.04 trainer.loss=grpo trainer.rewards.1.weight=2.0 trainer.resample=3 "
            "preprocessing.global_max_sequence_length=119",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_an_argument_means_what_it_means_in_ms_swift(text, expected):
    assert_has(converted(text), expected)


def test_paths_start_where_cd_has_led():
    Path("sub").mkdir()
    Path("sub/ten.jsonl").write_text(Path("ten.jsonl").read_text())
    assert "sub/ten.jsonl" in converted(f"source .venv/bin/activate\ncd sub && {SFT}ten.jsonl").read_text()


def test_gkds_beta_and_share_are_written_out():
    trl = "model_name_or_path: a/b\ndataset_name: plain.jsonl\nteacher_model_name_or_path: a/c"
    for text, name in (RLHF + "ten.jsonl --rlhf_type gkd --teacher_model Qwen/b", "a.sh"), (trl, "gkd.yml"):
        assert "  beta: 0.5\n  on_policy: 0.5\n" in converted(text, name).read_text()


def test_the_reference_has_no_adapter_unless_ref_adapters_gives_it():
    assert "reference: Qwen/a" in converted(RLHF + "pairs.jsonl --adapters out").read_text()
    assert "reference: Qwen/a" not in converted(RLHF + "pairs.jsonl --adapters out --ref_adapters out").read_text()


@pytest.mark.parametrize(
    ("text", "trained"),
    [
        (SFT + r"alpaca.jsonl --system 'Be\n{kind}'", "Be\n{kind}<|im_end|>\n<|im_start|>user\nHi\nsix<|im_end|>"),
        (SFT + """named.jsonl --columns '{"ask": "query"}'""", "user\nHi<|im_end|>\n<|im_start|>assistant\n[one<|"),
        (SFT + "turns.jsonl --loss_scale last_round", "assistant\none<|im_end|>"),
        (SFT.replace("sft", "pt") + "documents.jsonl", "<s>[one two</s>]"),
        (RLHF + "pairs.jsonl", "one<|im_end|>\n<|im_start|>user\nSo<|im_end|>\n<|im_start|>assistant\n[two<|im_end|>]"),
    ],
    ids=["alpaca", "columns", "last round", "pt", "pair"],
)
def test_the_same_text_is_trained(llama_folder, text, trained):
    assert trained in texts(converted(text, base_model=llama_folder))[0]


def test_a_scripts_flags_prevail_over_its_config_and_args_json_has_the_world_size():
    config = "model: Qwen/a\ndataset: ten.jsonl\nlora_rank: 4\nlearning_rate: 3e-4\nENV: {NPROC_PER_NODE: 32}"
    assert_has(converted(config, "sft.yaml"), "adapter.r=4 trainer.batch_size=32")
    assert_has(converted("swift sft sft.yaml --lora_rank 2"), "adapter.r=2 optimizer.learning_rate=0.0003")
    saved = {"model": "Qwen/a", "dataset": ["pairs.jsonl"], "swift_version": "4.6.0", "global_world_size": 5}
    saved |= {"rlhf_type": "cpo", "loss_type": "simpo", "galore_rank": 128, "kl_coef": 0.05, "hub_token": "s3cret"}
    warnings = Warnings()
    path = converted(json.dumps(saved), "args.json", observer=warnings)
    assert_has(path, "trainer.loss=simpo trainer.batch_size=20")
    assert "galore" not in warnings.text and "s3cret" not in path.read_text()


def test_given_data_and_devices_stand_for_what_cannot_be_read():
    text = "NNODES=$NODES " + SFT + "swift/self-cognition --gradient_accumulation_steps 1"
    assert_has(converted(text, data="ten.jsonl", devices=3), "trainer.batch_size=3 data.train.prompt={instruction}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("swift infer --model Qwen/a", "does not run swift sft"),
        (f"{SFT}ten.jsonl\n\n{SFT}alpaca.jsonl", "lines 1, 3 each train"),
        (SFT + "ten.jsonl\n --lora_rank 4", "line 2: this flag is not part of a command"),
        (SFT + "ten.jsonl \\ \n --lora_rank 4", "line 2: this flag is not part of a command"),
        (SFT + "'ten.jsonl", "line 1: the quote ' is never closed"),
        (SFT + "ten.jsonl \\\n --lora_rank $RANK", "line 2: lora_rank is known only by running"),
        (f"R=4\nsource env.sh\n{SFT}ten.jsonl --lora_rank $R", "lora_rank is known only by running"),
        (f". env.sh\n{SFT}ten.jsonl --lora_rank ${{R:-4}}", "lora_rank is known only by running"),
        (SFT + "ten.jsonl $MORE", "some arguments are known only by running"),
        ("NNODES=$NODES " + SFT + "ten.jsonl", "Give --devices"),
        (SFT + "ten.jsonl --columns {a:b}", "columns is not JSON"),
        (SFT + "ten.jsonl --new_in_a_later_version 3", "new_in_a_later_version: not converted"),
        (SFT.replace("swift", "megatron") + "ten.jsonl", "Megatron-SWIFT"),
        (SFT.replace("Qwen", "someone") + "ten.jsonl", "does not know the Hub id of someone/a"),
        (SFT + "someone/rows", "does not know the Hub id of someone/rows"),
        (SFT + "modelscope/self-cognition --use_hf true", "prepares with code of its own"),
        (SFT + "functions.jsonl", "leave out the column functions"),
        (SFT + "clips.jsonl", "training on video"),
        (SFT + "named.jsonl", "rows that have only an answer"),
        (SFT + "weighted.jsonl", "leave out the messages' weight"),
        (SFT + "some.jsonl --system Hello", "default system message for only some rows"),
        (SFT + "ten.jsonl --loss_scale default+hermes", "as hermes does"),
        (SFT + "ten.jsonl --task_type embedding", "--trainer embed"),
        (RLHF + "ten.jsonl --rlhf_type gkd --teacher_model_server http://localhost:1", "teacher under `swift deploy`"),
        (GRPO + "cosine", "reward like cosine"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_cannot_be_converted_is_refused_by_name(text, words):
    with pytest.raises(InputError) as refusal:
        converted(text)
    assert words in str(refusal.value)
    assert not list(Path().glob("train.ftcli.*"))
