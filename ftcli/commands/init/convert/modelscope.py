"""Finds the Hub ids for ms-swift's models and data sets, which are ModelScope's unless it is told otherwise.

The same id may be someone else's on the Hub, so an id that ms-swift 4.6 does not pair with a Hub id is refused.
"""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from ftcli.commands.init.convert.ledger import Conversion
from ftcli.commands.init.convert.sources import is_hub_id

_SAME_OWNERS = (
    "Qwen deepseek-ai OpenGVLab google mistralai moonshotai allenai llava-hf lmms-lab unsloth BAAI AIDC-AI XiaomiMiMo "
    "baichuan-inc ByteDance-Seed inclusionAI stepfun-ai Kwai-Keye meituan-longcat rednote-hilab OpenBuddy xverse"
)
# The Hub's owner for each pattern of ModelScope's ids. The first match counts, and the model's name stays.
_OWNERS = {f"{owner}/*": owner for owner in _SAME_OWNERS.split()} | {
    "ZhipuAI/[Gg][Ll][Mm]*": "zai-org",
    "ZhipuAI/chatglm*": "zai-org",
    "Shanghai_AI_Laboratory/*": "internlm",
    "Tencent-Hunyuan/*": "tencent",
    "01ai/*": "01-ai",
    "OpenBMB/*": "openbmb",
    "MiniMax/*": "MiniMaxAI",
    "nv-community/*": "nvidia",
    "openai-mirror/*": "openai",
    "PaddlePaddle/ERNIE*": "baidu",
    "PaddlePaddle/PaddleOCR*": "PaddlePaddle",
    "LLM-Research/Llama-[34]*": "meta-llama",
    "LLM-Research/Meta-Llama-3*B": "meta-llama",
    "LLM-Research/Meta-Llama-3*B-Instruct": "meta-llama",
    "LLM-Research/gemma-*": "google",
    "LLM-Research/[Pp]hi-*": "microsoft",
    "AI-ModelScope/*gemma*": "google",
    "AI-ModelScope/Mi[sx]tral-*": "mistralai",
    "AI-ModelScope/Skywork-*": "Skywork",
}


class BuiltIn(NamedTuple):
    """This describes a data set that ms-swift knows by name, and how it reads the rows."""

    hub_id: str
    columns: str = ""  # separated by spaces; for when the rows cannot be read
    renamed: Mapping[str, str] = {}
    split: str = "train"
    prompt: str | None = None  # for all rows
    difference: str | None = None  # what ms-swift does to the rows, and ftcli does not


_ALPACA = "instruction input output"
_PAIR = {"chosen": "response", "rejected": "rejected_response"}
_BUILT_IN = {
    "AI-ModelScope/alpaca-gpt4-data-en": BuiltIn("vicgalle/alpaca-gpt4", _ALPACA),
    "AI-ModelScope/alpaca-cleaned": BuiltIn("yahma/alpaca-cleaned", _ALPACA),
    "AI-ModelScope/alpaca-gpt4-data-zh": BuiltIn(
        "llm-wizard/alpaca-gpt4-data-zh", _ALPACA, difference="removes a label from the start of some inputs"
    ),
    "AI-ModelScope/LongAlpaca-12k": BuiltIn(
        "Yukang/LongAlpaca-12k", _ALPACA, difference="removes a label from the start of some answers"
    ),
    "AI-ModelScope/LaTeX_OCR": BuiltIn(
        "linxy/LaTeX_OCR",
        "image text",
        split="train+validation+test",
        prompt="Write this formula in LaTeX.",
        difference="words the prompt differently",
    ),
    "hjh0119/shareAI-Llama3-DPO-zh-en-emoji": BuiltIn(
        "shareAI/DPO-zh-en-emoji",
        "question answer_zh answer_en",
        {"answer_zh": "response", "answer_en": "rejected_response"},
        difference="removes the emoji's variation selectors",
    ),
    "swift/RLAIF-V-Dataset": BuiltIn("openbmb/RLAIF-V-Dataset", "image question chosen rejected", _PAIR),
    "swift/chinese-c4": BuiltIn("shjwudp/chinese-c4", "text"),
    "swift/SlimOrca": BuiltIn("Open-Orca/SlimOrca"),
    "swift/no_robots": BuiltIn("HuggingFaceH4/no_robots"),
    "swift/OpenHermes-2.5": BuiltIn("teknium/OpenHermes-2.5"),
    "AI-ModelScope/Open-Platypus": BuiltIn("garage-bAInd/Open-Platypus"),
    "AI-ModelScope/chartqa_digit_r1v_format": BuiltIn("zyang39/chartqa_digit_r1v_format"),
    "liucong/Chinese-DeepSeek-R1-Distill-data-110k-SFT": BuiltIn("Congliu/Chinese-DeepSeek-R1-Distill-data-110k-SFT"),
}
_SAME_DATA_SETS = (
    "AI-MO/NuminaMath-TIR AI-MO/NuminaMath-CoT AI-MO/NuminaMath-1.5 lmms-lab/multimodal-open-r1-8k-verified "
    "open-thoughts/OpenThoughts-114k bespokelabs/Bespoke-Stratos-17k"
)
_BUILT_IN |= {name: BuiltIn(name) for name in _SAME_DATA_SETS.split()}
# ms-swift prepares these in its own way. It goes by the name alone, whoever owns the data set and wherever it is.
_PREPARED = (
    "100PoisonMpts A-OKVQA AdvertiseGen AgentInstruct_copy alpha-umi-toolbench-processed-v2 aya_collection "
    "blossom-math-v2 captcha-images ChartQA chinese-poetry-collection cinepile clevr_cogen_a_train clue coco "
    "coco_2014_caption CodeExercise-Python-27k competition_math Countdown-Tasks-3to4 databricks-dolly-15k "
    "DISC-Law-SFT DocQA-RL-1.6K Duet-v0.5 DuReader_robust-QG egoschema Evol-instruction-66k falcon-refinedweb "
    "firefly-train-1.1M function-calling-chatml garbage265 GenQA geometry3k github-code gpt4v-dataset GQA GRIT "
    "GuanacoDataset HC3 HC3-Chinese hh-rlhf hh_rlhf_cn Human-Like-DPO-Dataset Infinity-Instruct instruct jd "
    "lawyer_llama_data leetcode-solutions-python llava-data LLaVA-Instruct-150K llava-instruct-mix-vsft "
    "LLaVA-Pretrain LLaVA-Video-178K lmsys-chat-1m lnqa M3IT Mantis-Instruct MATH-lighteval math-trn-format "
    "MathInstruct MathR MathR-32B-Distill medical_zh MideficsDataset moondream2-coyo-5M-captions MovieChat-1K-test "
    "ms_bench MSAgent-Bench MSAgent-MultiRole Multimodal-Mind2Web OCR-VQA OK-VQA_train OpenOrca OpenOrca-Chinese "
    "orca_dpo_pairs orpo-dpo-mix-40k path-vqa pile-val-backup pixelprose Qwen3-1.7-TTS-SFT-Furina R1-Distill-SFT "
    "RedPajama-Data-V2 refcoco refcocog ruozhiba SA1B-Dense-Caption SA1B-Paired-Captions-Images scidocs-reranking "
    "ScienceQA self-cognition ShareGPT-4o ShareGPT4V sql-create-context stack-exchange-paired "
    "stackoverflowdupquestions-reranking starcoderdata stsb sudoku-extreme-1k synthetic_text_to_sql TextCaps "
    "the-stack tigerbot-law-plugin ultrachat_200k verifiable-coding-problems-python "
    "verifiable-coding-problems-python_decontaminated VQAv2 wds_voc2007_multilabel WebInstructSub "
    "wikipedia-cn-20230720-filtered xlam-function-calling-60k zh_cls_fudan-news zh_ner-JAVE zhihu_rlhf_3k"
)
_MEDIA = {"VideoChatGPT": "video", "speech_asr_aishell1_trainsets": "audio"}
_GIVE_THE_ROWS = "Save the rows as they should be trained, and give them: ftcli init DATA --from CONFIG."


def _uses_the_hub(c: Conversion) -> bool:
    return bool(c.get("use_hf") or c.get("ENV.USE_HF"))


def model_place(c: Conversion, key: str) -> str:
    """Returns the path or the Hub id of the model that the config's `key` names."""
    if c.get(key) is None:
        c.refuse(key, "default model", "Name one, or give --base-model.")
    name = c.place(c.get(key))
    if _uses_the_hub(c) or os.path.isabs(name) or name.startswith(".") or name.count("/") != 1:
        return name
    owner = next((owner for pattern, owner in _OWNERS.items() if fnmatchcase(name, pattern)), None)
    if owner is None:
        fix = "Write its Hub id or its folder there. If the config's ids are the Hub's too, add --use_hf true."
        c.refuse(key, f"reader for ModelScope, and does not know the Hub id of {name}", fix)
    hub_id = f"{owner}/{name.partition('/')[2]}"
    if hub_id != name:
        c.warn(key, f"the Hub's {hub_id} is used instead of ModelScope's {name}")
    return hub_id


def data_set(c: Conversion, key: str, name: str, is_marked_hf: bool) -> BuiltIn:
    """Returns where a data set of the config's `key` is, and how ms-swift reads it. The place may be a path."""
    place = c.place(name)
    last_part = os.path.basename(place.rstrip("/"))
    if last_part in _MEDIA:
        c.refuse(key, f"training on {_MEDIA[last_part]}, which {name} has")
    if last_part in _PREPARED.split():
        c.refuse(key, f"reader for {name}, whose rows ms-swift prepares with code of its own", _GIVE_THE_ROWS)
    is_usable = is_marked_hf or _uses_the_hub(c) or not is_hub_id(place)
    for modelscope_id, known in _BUILT_IN.items():
        if last_part not in map(os.path.basename, (modelscope_id, known.hub_id)):
            continue
        if is_usable and name != modelscope_id:
            return known._replace(hub_id=place)
        if name != known.hub_id:
            c.warn(key, f"the Hub's {known.hub_id} is used instead of ModelScope's {name}")
        return known
    if not is_usable:
        fix = "Download it and give it: ftcli init DATA --from CONFIG. If it is on the Hub too, write HF:: before it."
        c.refuse(key, f"reader for ModelScope, and does not know the Hub id of {name}", fix)
    return BuiltIn(place)
