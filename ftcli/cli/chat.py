"""`ftcli chat`: its arguments, and the loop that reads a prompt and streams the answer."""

import sys
from contextlib import suppress

from ftcli import api
from ftcli.cli import flags
from ftcli.cli.common import Debug, err, guarded, show_error, shown
from ftcli.cli.progress import Display
from ftcli.errors import InputError


def chat(
    run: flags.Run,
    columns: flags.Columns = None,
    base: flags.Base = False,
    system: flags.System = None,
    max_new_tokens: flags.MaxNewTokens = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    seed: flags.Seed = 0,
    base_model: flags.BaseModel = None,
    debug: Debug = False,
) -> None:
    """Talk to the model. A reward model scores the answers that you type."""
    with guarded(False, debug):
        values = flags.columns(columns)
        sampling = flags.sampling(max_new_tokens, temperature, top_p, top_k)
        session = api.chat(
            run, base=base, system=system, sampling=sampling, seed=seed, base_model=base_model, observer=Display()
        )
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives input() editing and history)
            err.print("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.", style="dim")
        with suppress(EOFError):
            while (said := _read("> ")).strip() not in ("/exit", "/quit"):
                if said.strip() == "/reset":
                    session.reset()
                elif said.strip():
                    _turn(session, said, values)


def _read(label: str) -> str:
    return input(label if sys.stdin.isatty() and sys.stdout.isatty() else "")


def _turn(session: api.Chat, said: str, values: dict[str, str]) -> None:
    """A turn that fails or is interrupted is left out of the conversation."""
    try:
        if session.scores:
            print(f"{session.say(said, columns=values, answer=_read('answer> '))['score']:.6g}", flush=True)
        else:
            answer = session.say(said, columns=values, stream=lambda piece: print(shown(piece), end="", flush=True))
            print(flush=True)
            if not answer["stopped"]:
                err.print("(cut off: see --max-new-tokens)", style="dim")
    except KeyboardInterrupt:
        print()
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        show_error(error)
