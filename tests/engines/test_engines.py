"""Two ranks on every engine give one process's result. All cases share one launch.

A trainer joins with one line in TRAINERS: the overrides that turn the recipe into one of its own.
"""

import json
import sys
from pathlib import Path

import pytest
import rank_worker
import torch
import vision
from conftest import JUDGED, QUERIES, REWARDS, TIMES, Project
from families import shrunk_model
from packed_checkpoints import KINDS
from safetensors.torch import load_file
from toys import EOS, assert_same_tensors, long_rope, multimodal, save_for_head, save_model, tiny_model, toy_tokenizer
from transformers import AutoModelForCausalLM

from ftcli.engines.launch import launch
from ftcli.engines.ranks import Ranks
from ftcli.runs.checkpoints import CheckpointReader

PAIRS = "data={train: FOLDER/judged.jsonl, eval: {path: FOLDER/judged.jsonl, limit: 1}}"
SAMPLED = ["trainer.sampling.max_new_tokens=3"]
GKD = [*SAMPLED, "trainer.type=gkd", "trainer.teacher=FOLDER/teacher"]
OWN_TEACHER = [*SAMPLED, "trainer.type=gkd", "trainer.teacher_samples=true", "trainer.teacher_top_k=400"]
OWN_TEACHER += ["trainer.teacher_context={text} {category} {text}"]
GRPO = [*SAMPLED, "trainer.type=grpo", "trainer.group_size=2", "trainer.rewards=[FOLDER/rewards.py:even]"]
TRAINERS = {
    "dpo": [PAIRS, "trainer.type=dpo", "trainer.sft_weight=0.1"],
    "kto": [PAIRS, "trainer.type=kto", "trainer.bad_weight=2", "data.completion={chosen}"],
    "reward": [PAIRS, "trainer.type=reward", "trainer.centring=0.1"],
    "gkd": [*GKD, "trainer.sft_weight=0.1"],
    "chord": [*GRPO, "trainer.beta=0.1", "trainer.updates=2", "trainer.chord={decay: 3, batch_size: 1}"],
}
ENGINES = {
    "ddp": "{type: ddp}",
    "fsdp": "{type: fsdp}",
    "zero1": "{type: deepspeed, zero_stage: 1}",
    "zero2": "{type: deepspeed, zero_stage: 2}",
    "zero3": "{type: deepspeed, zero_stage: 3}",
    "zero2-offload": "{type: deepspeed, zero_stage: 2, offload: optimizer}",
    "zero3-offload": "{type: deepspeed, zero_stage: 3, offload: all}",
}
KEPT = {"zero3-kept": ENGINES["zero3"]}  # small parameters stay gathered between uses, as they do outside tests
COMPILED = {f"{name}-compiled": ENGINES[name].replace("}", ", compile: true}") for name in ("fsdp", "zero2")}
MORE = {"fsdp-offload": "{type: fsdp, offload: all}", "replicas": "{type: fsdp, shard_over: 1}"}
MORE |= {f"{name}-team": ENGINES[name].replace("}", ", sequence_parallel: 2}") for name in ("ddp", "fsdp", "zero3")}
# Odd sizes, so that tensors do not divide between two ranks.
ODD = {
    "vocab_size": 401,
    "hidden_size": 33,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "intermediate_size": 47,
}
SHALLOW = {"num_hidden_layers": 1}  # a case's time goes by its collectives, and those by its layers


def said_to_be_tied():
    model = tiny_model()
    model.config.tie_word_embeddings = True  # as after merging an adapter on the head
    return model


def peaked():
    """Its first head's logit is 50 at the token A, 200 at B, and 0 elsewhere."""
    model, (a, b) = tiny_model(num_key_value_heads=4, **SHALLOW), toy_tokenizer().convert_tokens_to_ids(["A", "B"])
    embedding, attention = model.model.embed_tokens.weight.data, model.model.layers[0].self_attn
    embedding[:, 0], embedding[[a, b]] = 0, 0
    embedding[[a, b], :2] = torch.tensor([[1, 31**0.5], [2, 28**0.5]])  # which the norm leaves as they are
    for layer in (attention.q_proj, attention.k_proj):
        layer.weight.data[:8] = 0
        layer.weight.data[0, 0] = (50 * 8**0.5) ** 0.5
    return model


MODELS = {
    "peaked": peaked,
    "deep": lambda: tiny_model(attention_bias=True, **ODD),
    "fused": lambda: tiny_model("gpt2", **SHALLOW),
    "normed": lambda: tiny_model("gemma3_text", layer_types=["full_attention"], **SHALLOW),
    "not-really-tied": said_to_be_tied,
    "tied": lambda: tiny_model(tie_word_embeddings=True, **ODD, **SHALLOW),
    "untied": lambda: tiny_model(**ODD, **SHALLOW),
    "new-stop": lambda: tiny_model(eos_token_id=EOS, tie_word_embeddings=True, **SHALLOW),
    "full-vocabulary": lambda: tiny_model(vocab_size=len(toy_tokenizer()), **SHALLOW),
    "long-rope": long_rope,
    "teacher": lambda: tiny_model("qwen3", vocab_size=416, **SHALLOW),
    "experts": lambda: tiny_model("qwen3_moe"),
    "sinks": lambda: tiny_model("gpt_oss"),
    "no-tree": lambda: shrunk_model(
        "deepseek_v32", layer_types=["indexed_attention"], mlp_layer_types=["sparse"], **SHALLOW
    ),
    "hybrid": lambda: shrunk_model(
        "qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    ),
    "mamba": lambda: tiny_model("mamba"),
    "gemma3": lambda: multimodal("gemma3"),
}
# 11 rows in steps of 5 end each epoch with one row, and there is one row to evaluate: a rank has nothing to score.
# The budget gives the ranks different numbers of micro-batches.
COMMON = ["trainer={batch_size: 5, max_steps: 4, micro_batch_tokens: 45, eval_every: 2, precision: fp32}"]
COMMON += ["data.eval={path: FOLDER/rows.jsonl, limit: 1}"]
SGD = ["optimizer={type: sgd, learning_rate: 0.1, momentum: 0.5, weight_decay: 0.1, max_grad_norm: 4}"]
ADAMW = ["optimizer={learning_rate: 3e-3, weight_decay: 0.1, epsilon: 1e-4}"]
MUON = ["optimizer={type: muon, learning_rate: 0.01, weight_decay: 0.1, epsilon: 1e-3, max_grad_norm: 4}"]
MUON_CLIP = [*MUON, "optimizer.type=muon_clip", "optimizer.tau=2"]
ADAFACTOR = ["optimizer={type: adafactor, learning_rate: 3e-3, weight_decay: 0.1}"]
LORA = ["adapter.r=3"]
RECOMPUTE = ["trainer.activation_checkpointing=true"]

LONG_PROMPTS = [f"data.system={'xq' * 30}", "trainer.micro_batch_tokens=130"]  # so that token mixers have trunks

SHARDED = ["fsdp", "zero3"]
PLAIN = ["ddp", "zero1", "zero2", *SHARDED]
CASES = {
    "sft-full-tied": ("tied", SGD, ["ddp", "zero2", *SHARDED]),
    "sft-full-untied": ("untied", SGD, list(ENGINES)),
    "sft-lora-tied": ("tied", SGD + LORA, ["ddp", "zero2", *SHARDED]),
    "sft-lora-untied": ("untied", SGD + LORA, ["zero1", "zero2-offload", "zero3-offload"]),
    "unclipped": ("untied", [*SGD, "optimizer.max_grad_norm=null"], ["fsdp", "zero1", "zero3"]),
    "recompute-full": ("untied", SGD + RECOMPUTE, SHARDED),
    "recompute-lora": ("untied", SGD + LORA + RECOMPUTE, list(COMPILED)),
    "lora-on-head": ("untied", [*SGD, "adapter.target_modules=[v_proj, lm_head]"], SHARDED),
    "own-head": ("not-really-tied", SGD, ["fsdp"]),
    "stop-row": ("new-stop", SGD + LORA, SHARDED),
    "new-token": ("full-vocabulary", [*SGD, *LORA, "preprocessing.new_special_tokens=[parcel]"], SHARDED),
    "experts": ("experts", SGD, ["zero2"]),
    "fallback": ("no-tree", SGD, SHARDED),
    "sinks": ("sinks", [*SGD, "trainer.router_balancing=0.5"], ["ddp", *SHARDED]),
    "expert-lora": ("experts", [*SGD, *LORA, *RECOMPUTE, "adapter.experts=true", *TRAINERS["chord"]], ["zero3"]),
    "experts-alone": ("experts", [*SGD, "adapter={r: 3, experts: true, target_modules: [gate_up_proj]}"], ["zero3"]),
    "hybrid": ("hybrid", [*SGD, *LONG_PROMPTS], SHARDED),
    "hybrid-dpo": (
        "hybrid",
        [*SGD, *LORA, *RECOMPUTE, *TRAINERS["dpo"], *LONG_PROMPTS, "optimizer.learning_rate=0.01"],
        ["fsdp"],
    ),
    "hybrid-grpo": ("hybrid", [*SGD, *TRAINERS["chord"], *LONG_PROMPTS, "trainer.max_steps=2"], ["zero3"]),
    "mamba": ("mamba", [*SGD, "optimizer.learning_rate=0.01"], SHARDED),
    "multimodal": ("gemma3", SGD, SHARDED),
    "streamed": ("untied", [*SGD, "data.train={path: FOLDER/rows.jsonl, streaming: true}"], ["fsdp"]),
}
# test_joints.py has every trainer on every engine. These add a rank without rows, and checkpointed activations.
QUICK_ENGINES = {"dpo": "zero1", "reward": "zero2", "gkd": "fsdp"}
for trainer, overrides in TRAINERS.items():
    CASES[f"{trainer}-full"] = ("untied", SGD + overrides, [QUICK_ENGINES.get(trainer, "ddp"), "zero3"])
    CASES[f"{trainer}-lora"] = (
        "tied",
        [*SGD, *LORA, "adapter.target_modules=[v_proj, up_proj]", *RECOMPUTE, *overrides],
        ["fsdp"],
    )
CASES |= {
    "teacher-samples": ("untied", [*SGD, *GKD, "trainer.teacher_samples=true", "data.completion=null"], ["zero3"]),
    "stored-teacher": ("untied", [*SGD, *GKD[1:], "trainer.on_policy=0", "trainer.teacher_stored=true"], ["fsdp"]),
    "own-teacher": ("tied", [*SGD, *LORA, "adapter.target_modules=[v_proj]", *OWN_TEACHER], SHARDED),
    "grpo-generate": ("no-tree", [*SGD, *GRPO, "trainer.batch_size=1"], SHARDED),
    "grpo-no-signal": ("untied", [*SGD, *GRPO, "trainer.rewards=[json]", "trainer.max_steps=1"], ["zero2", *SHARDED]),
    "out-of-memory": ("untied", [*SGD, *TRAINERS["chord"], "trainer.micro_batch_tokens=999"], ["ddp"]),
    "task-metrics": ("untied", [*SGD, "evaluation={metrics: [text], max_new_tokens: 3}"], ["zero3"]),
    "choices": ("untied", [*SGD, "evaluation={metrics: [log_loss], choices: auto}"], ["fsdp"]),
    "one-pair": ("untied", [*SGD, *TRAINERS["dpo"], "trainer.batch_size=1", "trainer.max_steps=3"], ["ddp", *SHARDED]),
    "pairs-apart": ("long-rope", SGD + TRAINERS["dpo"], SHARDED),
    "named-reference": ("untied", [*SGD, *TRAINERS["dpo"], "trainer.reference=FOLDER/tied"], ["zero2", *SHARDED]),
    "continued": ("tied", [*SGD, *TRAINERS["dpo"], "adapter.path=FOLDER/runs/sft-lora-tied/alone/model"], SHARDED),
}
# Of 7 rows in steps of 5, one has no image. The ranks have different numbers of images, and at times none.
IMAGES = [*SGD, "data={train: FOLDER/images.jsonl, eval: {path: FOLDER/images.jsonl, limit: 1}, images: images}"]
IMAGES += ["trainer.max_steps=2"]
TOWER = ["trainer.train_vision=tower"]
PROJECTOR = [*LORA, "adapter.target_modules=[v_proj]", "trainer.train_vision=projector"]
IMAGE_PAIRS = ["trainer.type=dpo", "data.chosen={answer}"]
SEEING = ("qwen3_vl", "qwen3_5", "gemma3", "llava", "smolvlm")
CASES |= {f"images-{family}": (f"see-{family}", IMAGES + TOWER, ["zero3"]) for family in SEEING}
CASES |= {
    "images-qwen3_vl": ("see-qwen3_vl", IMAGES + TOWER, SHARDED),
    "images-frozen": ("see-qwen3_vl", IMAGES + LORA, ["zero3"]),
    "images-one-row": ("see-llava_next", [*IMAGES, *TOWER, "trainer.batch_size=1", "trainer.max_steps=4"], PLAIN),
    "images-projector": ("see-qwen3_vl", IMAGES + PROJECTOR + RECOMPUTE, ["zero2", *SHARDED]),
    "images-dpo": ("see-gemma3", IMAGES + PROJECTOR + IMAGE_PAIRS, ["fsdp"]),
    "images-grpo": ("see-qwen3_vl", [*IMAGES, *PROJECTOR, *GRPO, "trainer.beta=0.1"], ["zero3"]),
    "images-lockstep": ("see-llava", [*IMAGES, *LORA, *GRPO, "trainer.batch_size=3"], SHARDED),
}
CLASSIFY = ["trainer.type=classify", "data.completion=null", "data.label=category", "trainer.class_weights=balanced"]
PASSAGES = "data={train: FOLDER/queries.jsonl, eval: {path: FOLDER/queries.jsonl, limit: 1}}"
EMBED = [PASSAGES, "trainer.type=embed", "trainer.matryoshka=[8]", "trainer.temperature=0.5"]
LISTWISE = [PASSAGES, "trainer.type=rerank", "trainer.loss=listwise"]
CASES |= {
    "classify": ("encoder", SGD + CLASSIFY, ["ddp", "zero2", *SHARDED]),
    "classify-lora": ("tied", SGD + LORA + CLASSIFY, ["fsdp-team"]),
    "rerank": ("encoder", [*SGD, *LORA, PASSAGES, "trainer.type=rerank"], ["zero3"]),
    "listwise": ("untied", SGD + LISTWISE, ["fsdp"]),
    "embed": ("encoder", SGD + EMBED, ["ddp", *SHARDED]),
    "embed-lora": ("tied", SGD + LORA + RECOMPUTE + EMBED, ["zero2", "ddp-team"]),
}
OPTIMIZERS = {
    "muon": ("untied", MUON, PLAIN),
    "muon_clip": ("deep", MUON_CLIP, list(ENGINES)),
    "muon_clip-fused": ("fused", [*MUON_CLIP, "optimizer.tau=0.5"], ["zero2", *SHARDED]),
    "muon_clip-normed": ("normed", [*MUON_CLIP, "optimizer.tau=0.4"], SHARDED),
    "muon-experts": ("experts", [*MUON, "trainer.max_steps=2"], ["zero1", *SHARDED]),
    "muon-lora-plus": ("tied", [*MUON, *LORA, "adapter.lora_plus=4"], ["zero2", *SHARDED]),
    "adafactor": ("untied", ADAFACTOR, ["zero1", *SHARDED]),
}
EXPERTS_IN_NF4 = ["adapter.experts=true", "base_model.quantization=nf4"]
CASES |= OPTIMIZERS | {
    "dora": ("untied", [*SGD, "adapter={r: 3, dora: true, target_modules: [v_proj, up_proj]}"], SHARDED),
    "saved": ("tied", [*SGD, "adapter={target_modules: [v_proj], modules_to_save: [lm_head, norm]}"], SHARDED),
    "qlora": ("fused", [*SGD, *LORA, "base_model.quantization=nf4"], ["fsdp"]),
    "qlora-experts": ("experts", [*SGD, *LORA, *EXPERTS_IN_NF4, *GKD], ["fsdp"]),
    "packed": ("packed", [*SGD, *LORA, "adapter.experts=true", *RECOMPUTE], ["fsdp", "fsdp-offload", "zero3"]),
    "packed-tables": ("tied", [*SGD, *LORA, "base_model.quantize_embeddings=true", *TRAINERS["dpo"]], ["fsdp"]),
    "quantize-for": ("experts", [*SGD, *LORA, "trainer.quantize_for=fp8", "trainer.max_steps=1"], ["ddp"]),
    "offloaded": ("untied", [*SGD, "trainer.activation_checkpointing=offloaded"], SHARDED),
    "team": ("deep", SGD, ["ddp-team", "zero3-team"]),
    "team-balancing": ("sinks", [*SGD, "trainer.router_balancing=0.5"], ["ddp-team", "fsdp-team"]),
    "team-muon_clip": ("deep", MUON_CLIP, ["ddp-team", "fsdp-team"]),
    "team-dpo": ("sinks", [*SGD, *LORA, *TRAINERS["dpo"], "trainer.activation_checkpointing=offloaded"], ["fsdp-team"]),
    "team-chord": ("untied", SGD + TRAINERS["chord"], ["fsdp-team"]),
    "team-top-k": ("untied", [*SGD, *GKD, "trainer.teacher_top_k=8"], ["ddp-team"]),
    "team-centering": ("untied", [*SGD, *GRPO, "trainer.loss=score_centering"], ["ddp-team"]),
}
HALF = {
    "bf16-muon_clip": ("untied", [*MUON_CLIP, "trainer.precision=bf16"], ["zero2", "zero3-kept", *SHARDED]),
    "bf16-full": ("untied", [*SGD, "trainer.precision=bf16"], PLAIN),
    "bf16-qlora": ("untied", [*SGD, *LORA, "base_model.quantization=nf4", "trainer.precision=bf16"], ["fsdp-team"]),
    "bf16-compact": ("untied", [*SGD, "trainer.precision=bf16", "optimizer.compact=true"], ["ddp"]),
    "bf16-lora": ("untied", [*SGD, *LORA, "trainer.precision=bf16"], ["zero2", *SHARDED]),
    "fp16-lora": ("untied", [*SGD, *LORA, "trainer.precision=fp16"], ["ddp", "fsdp"]),
}
# Each is run unbroken, and stopped after step 2 and resumed: on its own engine, and by one plain process.
RESUMED = {
    "adamw-full": ("untied", ADAMW, list(ENGINES)),
    "adamw-more": ("untied", ADAMW, ["fsdp-offload", "replicas"]),
    "apart": ("untied", ADAMW, SHARDED),
    "adamw-lora-dropout": ("tied", [*ADAMW, *LORA, "adapter.dropout=0.2"], ["ddp", "zero3"]),
    "adamw-bf16": ("untied", [*ADAMW, "trainer.precision=bf16"], ["zero2", *SHARDED]),
    **{trainer: ("tied", ADAMW + TRAINERS[trainer], ["zero3"]) for trainer in ("dpo", "chord")},
    "chord-lora-resumed": ("tied", [*ADAMW, *LORA, *TRAINERS["chord"]], ["fsdp"]),
    "muon_clip-resumed": ("untied", MUON_CLIP, ["zero2", *SHARDED]),
    "adafactor-resumed": ("untied", ADAFACTOR, ["zero2", "fsdp"]),
    "best": ("untied", [*ADAMW, "data.eval=FOLDER/unlike.jsonl", "trainer.keep_best=loss"], SHARDED),
}
MOVED = {"adamw-full": ("untied", ADAMW, PLAIN), "muon_clip-resumed": ("untied", MUON_CLIP, ["zero2", "zero3"])}
DIVERGING = ("untied", ["optimizer={type: sgd, learning_rate: 1e38, max_grad_norm: null}"], ["ddp", "zero2", *SHARDED])
STILL = ("untied", ["optimizer.learning_rate=0", "trainer.precision=bf16", "trainer.max_steps=1"], ["zero2", "zero3"])
HALVING = ["optimizer={type: muon_clip, learning_rate: 0}", "data.train=FOLDER/ab.jsonl", "trainer.max_steps=2"]
AUTO = [*ADAMW, "optimizer.learning_rate=auto", "trainer.batch_size=3"]
RACED = {
    "auto-lora": ("tied", AUTO + LORA, ["ddp", "zero1", "fsdp"]),
    "auto-full": ("untied", AUTO, ["zero2", "zero3"]),
    "auto-head": ("encoder", [*AUTO, *CLASSIFY, "optimizer.head_learning_rate=0.01"], ["zero3-offload"]),
}
ALL = CASES | HALF | RESUMED | RACED | {"diverging": DIVERGING, "still": STILL, "halving": ("peaked", HALVING, PLAIN)}
CHECKED = {*RESUMED, *RACED, *OPTIMIZERS, *(f"{trainer}-lora" for trainer in TRAINERS)} - {"adamw-full", "muon_clip"}
CHECKED |= {
    "streamed",
    "recompute-full",
    "kto-full",
    "chord-full",
    "team-chord",
    "offloaded",
    "unclipped",
    "diverging",
    "still",
    "halving",
    "one-pair",
    "grpo-no-signal",
    "recompute-lora",
}


# The quick tier has every engine and every trainer once or more.
QUICK = {("sft-lora-tied", engine) for engine in ("ddp", "zero2", "fsdp", "zero3")}
QUICK |= {(f"{trainer}-full", QUICK_ENGINES.get(trainer, "ddp")) for trainer in TRAINERS}
QUICK |= {("out-of-memory", "ddp"), ("images-qwen3_vl", "fsdp"), ("team", "ddp-team"), ("embed", "ddp")}


def pairs(cases):
    return [(name, engine) for name, (_, _, engines) in cases.items() for engine in engines]


def tiered(cases):
    return [pytest.param(*pair, marks=[] if pair in QUICK else [pytest.mark.slow]) for pair in pairs(cases)]


def result_in(folder):
    """The measured values that do not depend on how the work was cut, and the saved tensors."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    lines = sorted(lines, key=lambda line: line["split"] == "eval")
    lines = [
        {key: line[key] for key in line.keys() - {"split", "perplexity", "computed_tokens", *TIMES}} for line in lines
    ]
    return lines, {k: v for path in folder.glob("model/*.safetensors") for k, v in load_file(path).items()}


class Runs:
    def __init__(self, folder):
        self.folder, self.project = folder, Project(folder, "unused")
        self.recipe = self.project.save()
        self.project.write_rows([{"text": "Hi", "category": "zq" * 20}], "unlike.jsonl")  # training only hurts here
        self.project.write_rows(JUDGED, "judged.jsonl")
        self.project.write_rows(QUERIES, "queries.jsonl")
        save_for_head("bert", folder / "encoder", **SHALLOW)
        self.project.write_rows([{"text": letter, "category": "one"} for letter in "AB"], "ab.jsonl")
        (folder / "rewards.py").write_text(REWARDS)
        for name, make in MODELS.items():
            save_model(make(), folder / name)
        KINDS["mxfp4"](folder)
        for family in (*SEEING, "llava_next"):
            vision.save_vlm(family, folder / f"see-{family}")
        vision.write_rows(folder)

    def overrides(self, name, engine, output):
        model, extra, _ = ALL[name]
        where = [f"base_model.name={self.folder / model}", f"output_dir={self.folder / 'runs' / name / output}"]
        settings = [text.replace("FOLDER", str(self.folder)) for text in (*COMMON, *extra)]
        return [*settings, *where, f"engine={(ENGINES | KEPT | COMPILED | MORE)[engine]}"]

    def case(self, name, engine, output, **options):
        report = str(self.folder / f"{name}-{output}.json")
        options |= {
            "checked": (name in CHECKED and engine not in COMPILED) or output.endswith(("handed", "taken")),
            "shard_above": 1000 * (engine in KEPT),
        }
        options["cramped"] = name == "out-of-memory"
        options["apart"] = name == "apart"
        options["gathers"] = name != "images-lockstep"
        options["copies"] = name in ("muon_clip", "bf16-muon_clip", "halving")
        return {"recipe": self.recipe, "overrides": self.overrides(name, engine, output), "report": report, **options}

    def alone(self, name, output="alone", **options):
        rank_worker.run_case(Ranks(torch.device("cpu")), self.recipe, self.overrides(name, "ddp", output), **options)
        return self.result(name, output)

    def result(self, name, output):
        return result_in(self.folder / "runs" / name / output)

    def reports(self, name, output):
        return json.loads((self.folder / f"{name}-{output}.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    runs = Runs(tmp_path_factory.mktemp("engines"))
    chosen = (item for item in request.session.items if item.module is request.module)
    is_whole = any(item.get_closest_marker("slow") for item in chosen)
    cases = all_cases(runs) if is_whole else [runs.case(*pair, pair[1]) for pair in pairs(ALL) if pair in QUICK]
    (runs.folder / "cases.json").write_text(json.dumps(cases))
    assert launch([sys.executable, rank_worker.__file__, str(runs.folder / "cases.json")], 2, lambda: None) == 0
    return runs


def all_cases(runs):
    runs.alone("sft-lora-tied")  # which another case goes on from
    cases = [runs.case(name, engine, engine, stop_after=1) for name, engine in pairs(RACED)]  # within the race
    cases += [runs.case(name, engine, engine, fails=name == "diverging") for name, engine in pairs(ALL)]
    for name, engine in pairs(RESUMED):
        uses = ("resumed", "handed") if (name, engine) in pairs(MOVED) else ("resumed",)
        cases += [runs.case(name, engine, f"{engine}-{use}", stop_after=2) for use in uses]
        cases.append(runs.case(name, engine, f"{engine}-resumed"))
    for name, engine in pairs(MOVED):
        runs.alone(name, f"{engine}-taken", stop_after=2)
        cases.append(runs.case(name, engine, f"{engine}-taken"))
    return cases


def approximately(line, tolerance):
    """Rewards are differences between sums of log-probabilities, so their error goes by the size of those."""
    scale = abs(line.get("chosen_log_prob") or line.get("rejected_log_prob") or line.get("accuracy", 0))
    differences = [key for key in line if key in ("margin", "kl") or key.endswith("_reward")]
    floors = dict.fromkeys(differences, max(tolerance * scale, tolerance**2))  # grpo's first kl is a square of rounding
    floors["sampler_gap"] = tolerance  # with fresh samples, it is only the rounding of log-probabilities of about 6
    floors["drift_loss"] = tolerance / 50  # a mean of differences between such log-probabilities, near 0 at first
    return {key: pytest.approx(line[key], tolerance, floors.get(key, 0)) for key in line}


def assert_close(found, expected, tolerance):
    assert found[0] == [approximately(line, tolerance) for line in expected[0]]
    assert_same_tensors(found[1], expected[1], tolerance)
    for name, tensor in expected[1].items():
        assert (found[1][name] - tensor).norm() <= tolerance * tensor.norm(), name


@pytest.mark.parametrize(("name", "engine"), tiered(CASES))
def test_two_ranks_give_one_processs_losses_norms_and_weights(runs, name, engine):
    assert [report["error"] for report in runs.reports(name, engine)] == [None, None]
    lines, weights = runs.alone(name)
    assert_close(runs.result(name, engine), (lines, weights), 1e-5)
    layouts = [
        json.loads(Path(runs.folder, "runs", name, o, "run.json").read_text())["layout"] for o in (engine, "alone")
    ]
    assert layouts[0] == layouts[1]
    assert not [text for text in runs.reports(name, engine)[0]["warnings"] if "differ" in text or "it fails" in text]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), pairs(RACED))
def test_two_ranks_that_stop_and_resume_run_the_same_race_of_rates_as_one_process(runs, name, engine, monkeypatch):
    rank_worker.shorten_races(monkeypatch.setattr)
    assert_close(runs.result(name, engine), runs.alone(name), 1e-5)
    ours, alone = (json.loads(Path(runs.folder, "runs", name, o, "run.json").read_text()) for o in (engine, "alone"))
    assert ours["learning_rate"] == alone["learning_rate"] and len(alone["rate_race"]["contenders"]) >= 3
    for found, expected in zip(ours["rate_race"]["contenders"], alone["rate_race"]["contenders"], strict=True):
        assert found == expected | {"losses": pytest.approx(expected["losses"], rel=1e-5)}


def test_when_one_rank_runs_out_of_memory_both_go_on_with_less(runs):
    first, second = (report["warnings"] for report in runs.reports("out-of-memory", "ddp"))
    assert first == second
    assert any("samples at a time" in text for text in first) and any("micro-batches of" in text for text in first)


@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_deepspeeds_own_group_waits_as_long_as_ours(runs, engine):
    assert [report["timeout"] for report in runs.reports("sft-lora-tied", engine)] == [7200, 7200]


@pytest.mark.slow
def test_the_cases_clip_some_steps_and_not_others(runs):
    norms = [line["grad_norm"] for name in CASES for line in runs.alone(name)[0] if "grad_norm" in line]
    assert min(norms) < 4 < max(norms)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), pairs(HALF))
def test_half_precision_stays_near_one_process(runs, name, engine):
    (lines, weights), (expected, reference) = runs.result(name, engine), runs.alone(name)
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], rel=2e-2)
    assert lines[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=2e-2)
    assert_same_tensors(weights, reference, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), pairs(RESUMED))
def test_stop_and_resume_is_exact_on_every_engine(runs, name, engine):
    progress = json.loads(
        (runs.folder / "runs" / name / f"{engine}-resumed/checkpoints/step-2/progress.json").read_text()
    )
    assert progress["format_version"] == (1 if name == "apart" else 2)
    assert_close(runs.result(name, f"{engine}-resumed"), runs.result(name, engine), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), pairs(MOVED))
def test_a_run_moves_between_two_ranks_and_one_process(runs, name, engine):
    expected = runs.alone(name)
    assert len(runs.result(name, f"{engine}-handed")[0]) == 3  # two steps and the first evaluation
    assert_close(runs.alone(name, f"{engine}-handed"), expected, 1e-5)
    assert_close(runs.result(name, f"{engine}-taken"), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("engine", PLAIN)
def test_the_ranks_share_out_each_whole_matrix_once_a_step(runs, engine):
    first, second = (report["orthogonalised"] for report in runs.reports("muon", engine))
    shapes = [list(tensor.shape) for name, tensor in runs.result("muon", engine)[1].items() if "_proj" in name]
    assert first and second and sorted(first + second) == sorted(4 * shapes)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), pairs({n: ALL[n] for n in ("muon_clip", "bf16-muon_clip", "halving")}))
def test_updates_and_clipping_reach_the_weights_that_every_rank_computes_with(runs, name, engine):
    first, second = runs.reports(name, engine)
    assert first["stale"] == second["stale"] == [] and first["checksum"] == second["checksum"]
    assert first["dtype"] == ("torch.bfloat16" if "bf16" in name and "zero" in engine else "torch.float32")


@pytest.mark.slow
def test_the_cases_clip_some_heads(runs):
    for name in (name for name in ALL if "muon_clip" in name):
        assert any(line.get("clipped_heads") for line in runs.alone(name)[0]), name


@pytest.mark.slow
@pytest.mark.parametrize("engine", PLAIN)
def test_a_head_that_peaks_at_50_on_one_rank_and_200_on_the_other_is_halved(runs, engine):
    lines, after = runs.result("halving", engine)
    assert [line["max_attention_logit"] for line in lines[:2]] == pytest.approx([200, 100], 1e-5)
    assert lines[0]["clipped_heads"] == 1
    for name, tensor in load_file(runs.folder / "peaked/model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            assert after[name][0, 0].item() == pytest.approx(tensor[0, 0].item() * 0.5**0.5, 1e-5)
            tensor[0, 0] = after[name][0, 0]
        assert torch.equal(after[name], tensor), name


@pytest.mark.slow
@pytest.mark.parametrize("engine", SHARDED)
def test_the_best_step_is_what_a_sharded_run_saves(runs, engine):
    folder = runs.folder / "runs/best" / engine
    step = json.loads((folder / "run.json").read_text())["model_step"]
    state = CheckpointReader(folder / f"checkpoints/step-{step}")
    saved = runs.result("best", engine)[1]
    assert step < 4
    assert all(torch.equal(state.read(f"weight/{name}"), one.flatten()) for name, one in saved.items())


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.parametrize("model", ["tied", "untied"])
def test_a_sharded_run_loads_each_matrix_of_a_layer_once_and_saves_an_ordinary_model(runs, model, engine):
    saved = AutoModelForCausalLM.from_pretrained(runs.folder / f"runs/sft-full-{model}" / engine / "model")
    base = AutoModelForCausalLM.from_pretrained(runs.folder / model)
    cut = sum(p.numel() for p in base.model.layers.parameters() if p.ndim > 1)
    whole = sum(int(p.count_nonzero()) for p in base.parameters()) - cut
    loaded = [report["loaded"] - whole for report in runs.reports(f"sft-full-{model}", engine)]
    assert sum(loaded) == cut and max(loaded) < 0.55 * cut
    assert type(saved).__name__ == saved.config.architectures[0] == "LlamaForCausalLM"
    assert (saved.lm_head.weight is saved.model.embed_tokens.weight) == (model == "tied")


@pytest.mark.slow
@pytest.mark.parametrize("engine", STILL[2])
def test_the_fp32_master_starts_from_the_unrounded_weights(runs, engine):
    assert_same_tensors(runs.result("still", engine)[1], load_file(runs.folder / "untied/model.safetensors"), 0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", DIVERGING[2])
def test_every_rank_raises_the_same_error_on_a_non_finite_step(runs, engine):
    first, second = (report["error"] for report in runs.reports("diverging", engine))
    assert first == second and "Step 2" in first and "not finite" in first
