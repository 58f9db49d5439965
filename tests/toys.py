"""Tiny random models and toy tokenizers, for what SmolLM2 cannot show."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from ftcli.data.example import Example, TokenSequence

VOCABULARY = 400
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, START, END = range(4)
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = [
    "Answer: yes. Answer: no. Question: where is my parcel? The parcel left the depot on Monday.",
    "system user assistant Hi Hello billing shipping account one two three four five six seven",
] * 20


def toy_tokenizer(kind="bytes", template=CHATML):
    """Both kinds add BOS. `pieces` also puts a space before the text, as SentencePiece does."""
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def pair_tokenizer(token_types=True):
    """An encoder's: it has no chat template, and it marks a pair's second text."""
    backend = toy_tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A <|im_end|>",
        pair="<s> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<s>", BOS), ("<|im_end|>", END)],
    )
    names = ["input_ids", *["token_type_ids"] * token_types, "attention_mask"]
    tokens = {"cls_token": "<s>", "sep_token": "<|im_end|>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, model_max_length=500, **tokens)


_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": [END, EOS],
    "pad_token_id": EOS,
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Windows are longer than the self-check's probe, and shorter than the sequences of `uneven_examples`.
TREE_FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {},
    "mistral": {"sliding_window": 20},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, **_MIXED},
    "gemma3_text": _MIXED,
    "phi": {},
    "phi3": {"sliding_window": 20},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.15},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5},
    "cohere": {"logit_scale": 0.5},
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "phimoe": {"num_local_experts": 4, "sliding_window": 20, "router_jitter_noise": 0.0, **_EXPERTS},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 16, **_EXPERTS},
    "qwen3_moe": {"num_experts": 4, "mlp_only_layers": [0], **_EXPERTS},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default"},
        **_MIXED,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}
OTHER_FAMILIES = {
    "bloom": {},
    "mpt": {},
    "falcon": {"head_dim": None, "alibi": True},
}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "bert": _NO_DROPOUT,
    "roberta": _NO_DROPOUT,
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": BOS, "sep_token_id": END},
    "distilbert": {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "mpnet": _NO_DROPOUT,
    "electra": {"embedding_size": 16, **_NO_DROPOUT},
    "deberta-v2": {"pooler_hidden_size": 32, "relative_attention": True, **_NO_DROPOUT},
}


def tiny_config(family="llama", **changes):
    settings = _SMALL | (TREE_FAMILIES | OTHER_FAMILIES | ENCODERS).get(family, {}) | changes
    if family in ENCODERS:
        settings |= {"eos_token_id": END, "head_dim": None, "num_key_value_heads": None}
    return AutoConfig.for_model(family, **{name: value for name, value in settings.items() if value is not None})


def tiny_model(family="llama", **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(family, **changes)).eval()


def long_rope():
    """Its frequencies change beyond 24 tokens, so a short and a long sequence cannot share a pass."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 24}
    return tiny_model(rope_parameters={"rope_type": "longrope", "rope_theta": 10000.0, "factor": 2.0, **factors})


def multimodal(family):
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_config({"gemma3": "gemma3_text", "llava": "llama"}[family]).to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 4})
    config.mm_tokens_per_image = 4
    return AutoModelForImageTextToText.from_config(config)


def qwen3_5():
    """A multimodal checkpoint, of which AutoModelForCausalLM loads the text part as another architecture."""
    torch.manual_seed(0)
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
    text = _SMALL | linear | {"linear_value_head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision | {"num_position_embeddings": 16})
    return AutoModelForImageTextToText.from_config(config).eval()


def save_model(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or toy_tokenizer()).save_pretrained(folder)
    return folder


def save_for_head(family, folder, auto_class=AutoModel, template=None, **changes):
    """Saves an encoder or a decoder with its kind of tokenizer. It has no output layer, unless `auto_class` has."""
    torch.manual_seed(0)
    tokenizer = (
        pair_tokenizer(family in ("bert", "electra")) if family in ENCODERS else toy_tokenizer(template=template)
    )
    model = auto_class.from_config(tiny_config(family, **changes))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at 0, and a key's gets no gradient but rounding
            torch.nn.init.normal_(parameter, std=0.05)
    return save_model(model, folder, tokenizer)


def example(*rows, skip=1):
    """An Example that trains each row from index `skip` on."""
    return Example("toy", tuple(TokenSequence.of(row, [0.0] * skip + [1.0] * (len(row) - skip)) for row in rows))


def uneven_examples():
    """Shared prefixes, a duplicate, a row inside another, a lone root, a pair, and uneven weights."""
    random = np.random.RandomState(0)

    def run(length):
        return random.randint(4, VOCABULARY, length).tolist()

    system, question = run(23), run(5)
    first = system + question + run(9)
    weighted = TokenSequence.of([*run(6), EOS, *run(3), EOS], [0, 0, 0.5, 2, 0, 1, 1, 0, 1, 1, 1])
    return [
        example(first, skip=28),
        example(system + run(30), skip=40),
        example(first, skip=3),
        example(first[:31], skip=25),
        Example("toy", (weighted,)),
        example(system + question + run(2), system[:4] + run(44), skip=26),
        example(run(2)),
    ]


def stock_loss(model, examples):
    """The reference: the model's own forward pass on one row at a time, and cross-entropy written out."""
    total = weight = 0
    for sequence in (sequence for one in examples for sequence in one.sequences):
        ids, weights = torch.tensor(sequence.ids).long(), torch.tensor(sequence.weights)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        total = total + (torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none") * weights[1:]).sum()
        weight = weight + weights.sum()
    return total / weight


def gradients(model):
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def assert_same_tensors(ours, theirs, tolerance=1e-5):
    """Each tensor's error, relative to the norm of them all."""
    assert ours.keys() == theirs.keys()
    scale = torch.cat([tensor.flatten() for tensor in theirs.values()]).norm()
    assert scale > 0
    for name, tensor in theirs.items():
        assert (ours[name] - tensor).norm() <= tolerance * scale, name


def randomise_lora(model):
    """A fresh adapter adds zero, which would hide a wrong path through it."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
