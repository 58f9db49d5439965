"""Runs one of llama.cpp's converters, and corrects the file's metadata just before the converter writes it.

    python -P run_converter.py CORRECTIONS.json SCRIPT ARGUMENT...

The converter guesses a tokenizer's behaviour from the model's family, and has no flags for the facts. Correcting the
file afterwards would copy all its weights. This script imports nothing of ftcli's.
"""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def correct_metadata(gguf: Any, values: dict[str, Any], visible_ids: list[int]) -> None:
    """Makes every GGUF writer store `values`, and mark the tokens of `visible_ids` as text to be shown."""
    write_header = gguf.GGUFWriter.write_header_to_file

    def corrected(writer: Any, *arguments: Any, **options: Any) -> None:
        metadata = writer.kv_data[0]
        adders = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string, list: writer.add_array}
        for key, value in values.items():
            metadata.pop(key, None)
            adders[type(value)](key, value)
        for token in visible_ids:
            metadata["tokenizer.ggml.token_type"].value[token] = gguf.TokenType.USER_DEFINED
        write_header(writer, *arguments, **options)

    gguf.GGUFWriter.write_header_to_file = corrected


def store_exactly(gguf: Any, kind: str) -> None:
    """Makes every GGUF writer store each fp32 matrix as `kind`, or else as q8_0, if that holds it exactly.

    Any other matrix stays in fp32. So the file has the given weights, however the converter has renamed them.
    """
    add_tensor = gguf.GGUFWriter.add_tensor
    types = gguf.GGMLQuantizationType

    def quantising(writer: Any, name: str, tensor: Any, raw_dtype: Any = None, **options: Any) -> None:
        if raw_dtype == types.F32 and len(tensor.shape) > 1 and tensor.shape[-1] % 32 == 0:
            values = gguf.LazyNumpyTensor.to_eager(tensor)
            for candidate in dict.fromkeys([types[kind.upper()], types.Q8_0]):
                codes = gguf.quantize(values, candidate)
                if (gguf.dequantize(codes, candidate) == values).all():
                    tensor, raw_dtype = codes, candidate
                    break
        add_tensor(writer, name, tensor, raw_dtype=raw_dtype, **options)

    gguf.GGUFWriter.add_tensor = quantising


def leave_out_prediction_layers(conversion: Any) -> None:
    """Drops the layers for multi-token prediction, which training did not tune and older servers cannot load.

    The flag --no-mtp would do that, but it is an error for most families, and the converter of adapters lacks it.
    """
    get_model_class = conversion.get_model_class

    def without_them(*arguments: Any, **options: Any) -> Any:
        model_class = get_model_class(*arguments, **options)
        model_class.no_mtp = getattr(model_class, "supports_mtp_export", True)
        return model_class

    conversion.get_model_class = without_them


def main(corrections: str, script: str, *arguments: str) -> None:
    """Runs the converter `script` with its `arguments`. `corrections` is a JSON file of a `Metadata`."""
    source = Path(script).resolve().parent
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    gguf = import_module("gguf")
    metadata = json.loads(Path(corrections).read_bytes())
    kind = metadata.pop("exact_type")
    if kind:
        store_exactly(gguf, kind)
        metadata["values"]["general.file_type"] = int(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    correct_metadata(gguf, **metadata)
    if (source / "conversion").is_dir():  # earlier converters are one file, and write no such layers for Qwen
        leave_out_prediction_layers(import_module("conversion"))
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
