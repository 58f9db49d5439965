"""The kinds of folder that ftcli writes, and the names of the files that they have in common."""

import re
from enum import StrEnum

MANIFEST = ".ftcli-manifest"
Checksums = dict[str, int | None]  # by relative path; None if it is not known
Fingerprint = dict[str, str]  # the digest of each source of a result, by its name; see fingerprint.py
# What transformers and peft read of a model's folder.
MODEL_FILE = re.compile(
    r"(|adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)config\.json"
    r"|(|adapter_|pytorch_)model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|merges|spiece|tekken)\.(json|txt|model)"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.*|(modeling|configuration|tokenization)_\w+\.py"
)


class Kind(StrEnum):
    """The kinds of folder that ftcli writes. A manifest names its folder's kind."""

    RUN = "run"
    MODEL = "model"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    EXPORT = "export"
    TRACKER = "tracker"
    TOKENS = "tokens"
    SWEEP = "sweep"
    CONVERTER = "converter"
