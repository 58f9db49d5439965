"""Defines `ftcli generate` and `ftcli chat`: their arguments, and how answers are printed."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ftcli import api
from ftcli.cli import common
from ftcli.cli.common import AsJson, Debug, Overwrite, err, guarded, print_json, show_error, shown
from ftcli.cli.progress import Display, display
from ftcli.errors import InputError
from ftcli.results import Answer

_Images = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE", help="Attach this image file or URL to the prompt. You can repeat the flag."),
]


def _for_making(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Making training rows")


_Samples = Annotated[int, _for_making("Sample this many answers for each row.", "COUNT")]
_Rewards = Annotated[
    list[str] | None,
    _for_making("Score each answer with this reward, written as in trainer.rewards. You can repeat the flag.", "NAME"),
]
_Keep = Annotated[
    Literal["all", "passing", "best", "pairs"] | None,
    _for_making(
        "Write answers as training rows. all keeps every distinct answer, passing keeps answers that reach "
        "--min-reward, best keeps each row's best answer, and pairs keeps its best and worst as a preference pair."
    ),
]
_MinReward = Annotated[float | None, _for_making("Keep an answer only if its reward is at least this value.")]
_Exclude = Annotated[
    list[str] | None,
    _for_making(
        "Skip prompts that are in this data file, or in the data.eval of this run or recipe. You can repeat the flag.",
        "FILE",
    ),
]


def generate(
    run: common.AnyModel,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt to answer. Write - to read it from stdin.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Answer every row of this file instead of one prompt.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the answers for --data to this .jsonl or .csv file.")
    ] = None,
    columns: common.Columns = None,
    image: _Images = None,
    answer: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help=(
                "The text to score with the prompt: an answer for a reward model, a passage for a reranker, or the "
                "second text for a classifier of pairs."
            ),
        ),
    ] = None,
    choices: common.Choices = None,
    like: common.Like = None,
    base: common.Base = False,
    system: common.System = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    seed: common.Seed = 0,
    samples: _Samples = 1,
    reward: _Rewards = None,
    keep: _Keep = None,
    min_reward: _MinReward = None,
    exclude: _Exclude = None,
    model: common.ServedName = None,
    api_key_variable: common.KeyVariable = None,
    send: common.Send = "auto",
    concurrency: common.Concurrency = None,
    requests_per_minute: common.RequestsPerMinute = None,
    tokens_per_minute: common.TokensPerMinute = None,
    base_model: common.BaseModel = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Answer a prompt or a file of prompts, or make training rows from the answers.

    A classifier gives labels, a reward model or reranker gives scores, and an embedding model gives vectors.
    """
    with guarded(as_json, debug), display() as observer:
        if prompt == "-":
            prompt = sys.stdin.read().removesuffix("\n")
        answers = api.generate(
            run,
            prompt,
            data=data,
            output=output,
            overwrite=overwrite,
            columns=common.columns(columns),
            images=image or (),
            answer=answer,
            choices=choices,
            like=like,
            base=base,
            system=system,
            sampling=common.sampling(max_new_tokens, temperature, top_p, top_k),
            seed=seed,
            base_model=base_model,
            samples=samples,
            rewards=reward or (),
            keep=keep,
            min_reward=min_reward,
            exclude=exclude or (),
            model=model,
            api_key_variable=api_key_variable,
            send=send,
            concurrency=concurrency,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            each=(lambda answer: None) if output or as_json else _print_row,
            observer=observer,
        )
        if as_json:
            print_json({"answers": answers})
        elif output and not keep:
            err.print(f"Wrote {len(answers):,} rows to {output}")
        elif not data:
            _print_answer(answers[0])


def _print_answer(answer: Answer) -> None:
    if "generated" in answer:
        print(shown(answer["generated"]))
    elif "score" in answer:
        print(f"{answer['score']:.6g}")
    else:
        print(json.dumps(answer["generated_vector"]))
    if "generated_probability" in answer:
        err.print(f"(probability {answer['generated_probability']:.3f})", style="dim")


def _print_row(answer: Answer) -> None:
    from ftcli.commands.generate.tables import flat, json_line

    print(json_line(flat(answer)), flush=True)


def chat(
    run: common.AnyModel,
    columns: common.Columns = None,
    image: _Images = None,
    like: common.Like = None,
    base: common.Base = False,
    system: common.System = None,
    max_new_tokens: common.MaxNewTokens = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    seed: common.Seed = 0,
    model: common.ServedName = None,
    api_key_variable: common.KeyVariable = None,
    send: common.Send = "auto",
    base_model: common.BaseModel = None,
    debug: Debug = False,
) -> None:
    """Chat with a model in the terminal. With a reward model, you type the answers too, and it scores them."""
    with guarded(False, debug):
        values = common.columns(columns)
        sampling = common.sampling(max_new_tokens, temperature, top_p, top_k)
        session = api.chat(
            run,
            like=like,
            base=base,
            system=system,
            sampling=sampling,
            seed=seed,
            base_model=base_model,
            model=model,
            api_key_variable=api_key_variable,
            send=send,
            observer=Display(),
        )
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives input() editing and history)
            err.print("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.", style="dim")
            err.print("/image FILE adds an image to your next message.", style="dim")
        with suppress(EOFError):
            _converse(session, values, list(image or ()))


def _converse(session: api.Chat, values: dict[str, str], images: list[str]) -> None:
    """Reads messages and commands until the user leaves. `images` go with the first message."""
    while True:
        line = _read("> ")
        stripped = line.strip()
        if stripped in ("/exit", "/quit"):
            return
        if stripped == "/reset":
            session.reset()
            images = []
        elif line.startswith("/image "):
            images.append(line.removeprefix("/image ").strip())
        elif stripped or images:
            _turn(session, line if stripped else None, values, images)
            images = []


def _read(label: str) -> str:
    return input(label if sys.stdin.isatty() and sys.stdout.isatty() else "")


def _turn(session: api.Chat, prompt: str | None, values: dict[str, str], images: list[str]) -> None:
    """Answers one message. A turn that fails or is interrupted is left out of the conversation."""
    try:
        if session.scores:
            answer = session.say(prompt, columns=values, answer=_read("answer> "), images=images)
            print(f"{answer['score']:.6g}", flush=True)
        else:
            answer = session.say(
                prompt, columns=values, stream=lambda piece: print(shown(piece), end="", flush=True), images=images
            )
            print(flush=True)
            if not answer["stopped"]:
                err.print("(cut off: see --max-new-tokens)", style="dim")
    except KeyboardInterrupt:
        print()
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        show_error(error)
