"""Defines `ftcli export` and `ftcli push`: their arguments, and what they print."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.table import Table

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import AsJson, Debug, Overwrite, err, guarded, out, print_json
from ftcli.cli.progress import display
from ftcli.cli.tables import interval_cell, plain_table
from ftcli.results import Exported, ExportScores, Proof


def _for_gguf(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="GGUF")


def _for_merging(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Merging adapters")


Format = Annotated[
    Literal["transformers", "gguf", "ollama"],
    typer.Option(
        help=(
            "transformers writes a folder for transformers and vLLM. gguf writes a GGUF file for llama.cpp. "
            "ollama writes the GGUF file and a Modelfile."
        )
    ),
]
Dtype = Annotated[
    Literal["auto", "fp32", "bf16", "fp16"],
    typer.Option(
        help=(
            "Save the weights in this type. auto uses the base model's type, or fp32 where that is needed, as after "
            "a run in fp32."
        )
    ),
]
AdapterOnly = Annotated[
    bool, typer.Option("--adapter-only", help="Export only the LoRA adapter, unmerged, for vLLM or llama.cpp.")
]
BakePrompt = Annotated[
    bool,
    typer.Option(
        "--bake-prompt",
        help=(
            "Build the recipe's system message and prompt template into the chat template, so that clients send only "
            "their text."
        ),
    ),
]
ShardSize = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Split the weights into files of at most this size. The default is 5GB."),
]
Quantize = Annotated[
    str | None,
    typer.Option(
        metavar="TYPE", help="Quantise the weights: to int4 or fp8 for vLLM, or to a GGUF type such as q8_0 or q4_k_m."
    ),
]
ScoreRows = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help=(
            "After --quantize or --merge, compare the export with the run on this many evaluation rows. "
            "The default is 200, and 0 skips the comparison."
        ),
    ),
]
Merge = Annotated[
    list[Path] | None,
    _for_merging("Merge in the adapter of another run on the same base model. You can repeat the flag.", metavar="RUN"),
]
MergeMethod = Annotated[
    Literal["linear", "ties", "dare"] | None,
    _for_merging("Combine the adapters by this method. The default is linear."),
]
MergeWeight = Annotated[
    list[float] | None,
    _for_merging(
        "Weight each adapter in the merge. Give the flag once for each run, in order. The default is 1.", metavar="W"
    ),
]
MergeDensity = Annotated[
    float | None,
    _for_merging(
        "For ties and dare: keep this fraction of each adapter's entries. The default is 0.5.", metavar="SHARE"
    ),
]
LlamaCpp = Annotated[Path | None, _for_gguf("Use llama.cpp from this folder, if it is not on PATH.", metavar="FOLDER")]
DownloadConverter = Annotated[
    bool, _for_gguf("Download llama.cpp's GGUF converter without asking first.", "--download-converter")
]
NoCheck = Annotated[bool, typer.Option("--no-check", help="Skip testing the export in the program that will serve it.")]


def export(
    run: common.Run,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write to this folder. The default is RUN/export.")
    ] = None,
    format: Format = "transformers",
    dtype: Dtype = "auto",
    bake_prompt: BakePrompt = False,
    adapter_only: AdapterOnly = False,
    shard_size: ShardSize = None,
    quantize: Quantize = None,
    score_rows: ScoreRows = None,
    merge: Merge = None,
    merge_method: MergeMethod = None,
    merge_weight: MergeWeight = None,
    merge_density: MergeDensity = None,
    llama_cpp: LlamaCpp = None,
    download_converter: DownloadConverter = False,
    no_check: NoCheck = False,
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Save a run's model for serving, with any adapter merged in, and test it in the serving program."""
    with guarded(as_json, debug), display() as observer:
        result = api.export(
            run,
            output,
            format=format,
            dtype=dtype,
            quantize=quantize,
            score_rows=score_rows,
            merge=merge or (),
            merge_method=merge_method,
            merge_weights=merge_weight or None,
            merge_density=merge_density,
            adapter_only=adapter_only,
            bake_prompt=bake_prompt,
            shard_size=shard_size,
            llama_cpp=llama_cpp,
            download_converter=download_converter,
            confirm=_confirm if sys.stdin.isatty() and sys.stderr.isatty() else None,
            check=not no_check,
            overwrite=overwrite,
            base_model=base_model,
            observer=observer,
        )
        if as_json:
            print_json(result)
        else:
            out.print("\n".join(_lines(result, bool(merge))))
            for scores in result["scores"]:
                out.print(f"\nOn {scores['rows']:,} evaluation rows of {scores['run']}, with 95% intervals:")
                out.print(_table(scores))


def _confirm(question: str) -> bool:
    err.print(f"{question} (y/N) ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _lines(result: Exported, is_merge: bool) -> list[str]:
    where = result["file"] or result["folder"]
    lines = [f"Wrote step {result['step']:,} to {where}, in {result['quantization'] or result['dtype']}."]
    if not result["file"]:
        again = "Unpacked again" if result["quantization"] else "Loaded again by transformers"
        source = "the merged adapters'" if is_merge else "the run's"
        lines.append(f"{again}, its outputs are within {result['difference']:.2g} of {source}.")
        if result["kept"] is not None and not is_merge:
            lines.append(f"It keeps {result['kept']:.1%} of the tuning.")
    lines += map(_proven, result["proofs"])
    if result["client_sends"]:
        lines += ["", "To prompt it as training did, a client sends:"]
        lines += [f"  {item}" for item in result["client_sends"]]
        if result["can_bake"] and not result["baked"] and result["client_sends"] != ["Its tools, with each request"]:
            lines.append("With --bake-prompt, the chat template builds the prompt instead.")
    elif result["baked"]:
        lines += ["", "A client sends only its text."]
    if result["serve"]:
        lines += ["", "Serve it with:" if len(result["serve"]) == 1 else "Serve it with one of:"]
    return lines + [f"  {command}" for command in result["serve"]]


def _table(scores: ExportScores) -> Table:
    table = plain_table("", "run", "export", "the run's lead")
    for name, sides in scores["metrics"].items():
        table.add_row(
            name, interval_cell(sides["run"]), interval_cell(sides["export"]), interval_cell(sides["lead"], "+")
        )
    return table


def _proven(proof: Proof) -> str:
    """Returns a sentence on how the export did in one serving program."""
    facts = [f"{proof['same_tokens']} of {proof['chats']} chats became the tokens of training"]
    if "difference" in proof:
        facts = [facts[0].replace("chats", "texts"), f"its outputs are within {proof['difference']:.2g} of the run's"]
    if "stopped" in proof:
        facts.append(f"{proof['stopped']} of {proof['answers']} answers stopped")
    if "same_starts" in proof:
        facts.append(f"{proof['same_starts']} of {proof['starts']} answers began as the run's do")
    if "kept" in proof:
        facts.append(f"it keeps {proof['kept']:.1%} of the tuning")
    return f"In {proof['program']}: {'; '.join(facts)}."


def push(
    run: common.Run,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="The Hub repository to upload to, such as you/tickets.")],
    export: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Upload this export. The default is RUN/export.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the repository public.")] = False,
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Upload an export and its model card to the Hugging Face Hub. The repository is private by default."""
    with guarded(as_json, debug), display() as observer:
        result = api.push(
            run, repo, export=export, public=public, overwrite=overwrite, base_model=base_model, observer=observer
        )
        if as_json:
            print_json(result)
        else:
            seen_by = "private" if result["private"] else "public"
            size = f"{len(result['files'])} files, {result['bytes'] / 1e6:,.0f} MB"
            out.print(f"Pushed {size}, to {result['url']}, which is {seen_by}.")
