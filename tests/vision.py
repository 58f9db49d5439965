"""Tiny random vision-language models with their processors, rows with images, and their stock loss."""

import json

import numpy as np
import torch
import transformers
from families import TOWERS, shrunk_config
from PIL import Image
from toys import END, EOS, VOCABULARY, tiny_config, toy_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

FAMILIES = ("qwen3_vl", "gemma3", "qwen3_5", "llava", "idefics3", "smolvlm")
MORE_FAMILIES = ("gemma4", "qwen2_5_vl", "llava_next")
_ROOM = VOCABULARY + 64  # for the processors' own tokens
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.15}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}


def _tokenizer(written, opening="{{ bos_token }}", **special):
    """Its template writes `written` for an image."""
    template = opening + (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + written + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    plain = toy_tokenizer(template=template)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template}
    return type(plain)(tokenizer_object=plain.backend_tokenizer, extra_special_tokens=special, **names)


def _processor(name, image_processor, tokenizer, **options):
    """A video processor cannot be made without torchvision."""
    stock = getattr(transformers, name)
    kind = type(name, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    options |= dict.fromkeys(set(stock.get_attributes()) - {"image_processor", "tokenizer"})
    made = kind(image_processor=image_processor, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **options)
    kind.get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])  # which are those that it saves
    return made


def _text(family, **changes):
    return tiny_config(family, vocab_size=_ROOM, **changes).to_dict()


def _qwen(family):
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", **_QWEN_TOKENS)
    size = {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}
    pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    if family == "qwen3_vl":
        text = _text("qwen3_vl_text", rope_parameters=_AXES)
        tower = _QWEN_TOWER | {"deepstack_visual_indexes": [0]}
    elif family == "qwen2_5_vl":
        text = _text("qwen2_5_vl_text", rope_parameters=_AXES)
        tower = _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
        linear |= {"linear_value_head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
        text = _text("qwen3_5_text", rope_parameters=_AXES, **linear)
        tower = _QWEN_TOWER
    name = "Qwen2_5_VLProcessor" if family == "qwen2_5_vl" else "Qwen3VLProcessor"
    return _processor(name, pixels, tokenizer), {"text_config": text, "vision_config": tower, **ids}


def _gemma(_):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("<start_of_image>", **names)
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    config = {"text_config": _text("gemma3_text"), "vision_config": _TOWER | {"vision_use_head": False}}
    return _processor("Gemma3Processor", pixels, tokenizer, image_seq_length=16), config | ids | {
        "mm_tokens_per_image": 16
    }


def _gemma4(_):
    """Only its sliding layers attend both ways."""
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "audio_token": "<|audio|>"}
    tokenizer = _tokenizer("<|image|>", **names, boa_token="<|audio>", eoa_token="<audio|>")
    pixels = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2)
    text = shrunk_config(
        "gemma4_text", vocab_size=_ROOM, vocab_size_per_layer_input=_ROOM, use_bidirectional_attention="vision"
    )
    tower = TOWERS["gemma4"] | {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 80}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    return _processor("Gemma4Processor", pixels, tokenizer), {"text_config": text, "vision_config": tower, **ids}


def _llava(family):
    """Its template leaves BOS to the processor."""
    tokenizer = _tokenizer("<image>\n", opening="", image_token="<image>")
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    grids = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]} if family == "llava_next" else {}
    pixels = (transformers.LlavaNextImageProcessorPil if grids else transformers.CLIPImageProcessorPil)(
        **sizes, **grids
    )
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    config = {"text_config": _text("llama"), "vision_config": _TOWER, "image_token_index": tokenizer.image_token_id}
    return _processor("LlavaNextProcessor" if grids else "LlavaProcessor", pixels, tokenizer, **options), config | grids


def _smol(family):
    names = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    names |= {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    tokenizer = _tokenizer("<image>", **names)
    tokenizer.add_tokens([f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)], special_tokens=True)
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    pixels = getattr(transformers, f"{name}ImageProcessorPil")(**sizes)
    config = {"text_config": _text("llama"), "vision_config": _TOWER | {"image_size": 32, "patch_size": 8}}
    config |= {"image_token_id": tokenizer.image_token_id, "scale_factor": 2, "pad_token_id": EOS}
    return _processor(f"{name}Processor", pixels, tokenizer, image_seq_len=4), config


def tiny_vlm(family):
    """A model and its processor. Weights that start as constants, such as Gemma's projector, are moved."""
    makers = {"gemma3": _gemma, "gemma4": _gemma4, "llava": _llava, "llava_next": _llava}
    processor, config = (makers | {"idefics3": _smol, "smolvlm": _smol}).get(family, _qwen)(family)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **config)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.generation_config.eos_token_id = [END, EOS]
    return model, processor


def save_vlm(family, folder):
    model, processor = tiny_vlm(family)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def noise(width, height, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (height, width, 3), np.uint8))


_IMAGES = {"a.png": (40, 24, 1), "b.png": (40, 24, 2), "c.png": (20, 64, 3)}
# Two rows with the same text and other images, several about one, none, two, one twice, and one after its text.
ROWS = [
    {"prompt": "<image>Where is my parcel?", "images": ["a.png"], "answer": "The depot"},
    {"prompt": "<image>Where is my parcel?", "images": ["b.png"], "answer": "The depot"},
    {"prompt": "<image>Where is one?", "images": ["a.png"], "answer": "two three"},
    {"prompt": "Hi", "images": [], "answer": "Hello"},
    {"prompt": "<image>or<image>?", "images": ["c.png", "a.png"], "answer": "six"},
    {"prompt": "<image><image>", "images": ["b.png", "b.png"], "answer": "yes"},
    {"prompt": "Question: " + "one two " * 6 + "<image>", "images": ["c.png"], "answer": "no. Answer: seven"},
]
ROWS = [row | {"rejected": "billing", "label": index % 3 > 0} for index, row in enumerate(ROWS)]


def write_rows(folder, rows=ROWS, name="images.jsonl"):
    for image, settings in _IMAGES.items():
        noise(*settings).save(folder / image)
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def stock_inputs(processor, folder, row, answer=None):
    """The stock processor's output for a row's prompt, and for any answer up to its stop token."""
    images = iter(row["images"])
    pieces = row["prompt"].replace("<image>", "\0<image>\0").split("\0")
    parts = [{"type": "image"} if one == "<image>" else {"type": "text", "text": one} for one in pieces if one]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
    )
    text += "" if answer is None else f"{answer}<|im_end|>"
    opened = [[Image.open(folder / name) for name in images]] if row["images"] else None
    return processor(text=[text], images=opened, add_special_tokens=not text.startswith("<s>"), return_tensors="pt")


def stock_log_probs(model, processor, folder, row, answer):
    """Of the answer's tokens, from the stock forward pass on that row alone."""
    start = stock_inputs(processor, folder, row)["input_ids"].shape[1]
    inputs = stock_inputs(processor, folder, row, answer)
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return -torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:], reduction="none")


def stock_loss(model, processor, folder, rows=ROWS):
    return -torch.cat([stock_log_probs(model, processor, folder, row, row["answer"]) for row in rows]).mean()
