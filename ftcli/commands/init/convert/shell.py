"""Reads the commands of a shell script and their environments, without running it.

It knows quotes, comments, continued lines, plain variables and arithmetic. What only a shell could work out, such as
a command's output or a variable that is set in a loop, is Unresolved.
"""

import ast
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from ftcli.commands.init.convert.ledger import Unresolved, read_script
from ftcli.commands.init.convert.python_values import calculated
from ftcli.errors import InputError

Word = str | Unresolved

# shlex alone will not do: it forgets which quotes a $ was in, and it does not join continued lines.
_OUTPUT = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*+\))*+\)|`[^`]*`"
_BRACES = r"\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*+\})*+\}"
_EXPANSION = rf"{_OUTPUT}|{_BRACES}|\$(?:[A-Za-z_]\w*|[\d@*#?$!])"
_NOT_TEXT = r"\$'(?:\\.|[^'\\])*+'|(?<==)\([^)]*\)"  # C's escapes, and arrays
_PLAIN = r"""(?!\$[({])[^ \t\n'"`\\;&|<>()]"""
_PIECE = rf"""{_NOT_TEXT}|{_EXPANSION}|'[^']*'|"(?:\\.|{_OUTPUT}|[^"\\])*+"|\\.|{_PLAIN}"""
_HERE_DOCUMENT = r"""<<-?[ \t]*['"]?(?P<marker>\w+).*?\n\t*(?P=marker)(?=\n)"""
_REDIRECTION = rf"(?:&|\d*)[<>]+&?[ \t]*(?:{_PIECE})*+"
_TOKEN = re.compile(
    rf"\\\n|[ \t]+|#[^\n]*|{_HERE_DOCUMENT}|{_REDIRECTION}"
    rf"|(?P<end>&&|\|\||[\n;&|()])|(?P<word>(?:{_PIECE})++)|(?P<unclosed>.)",
    re.DOTALL,
)
_VARIABLE = re.compile(r"\$\{?(?P<name>\w+|[@*])(?:(?P<colon>:?)-(?P<default>[^'\"`\\]*)\}|\}?)")
_ARITHMETIC = re.compile(r"\$\(\((.+)\)\)|\$\(expr (.+)\)|`expr (.+)`")
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)
_DEPTHS = dict.fromkeys(("if", "for", "while", "until", "case", "{"), 1)
_DEPTHS |= dict.fromkeys(("fi", "done", "esac", "}"), -1)
_ACTIVATION = re.compile(r"(^|/)(activate|conda\.sh|\.bashrc|set_env\.sh)$")  # these only choose programs
_KEYWORDS = {*_DEPTHS, "then", "else", "elif", "do"}


@dataclass(frozen=True)
class Command:
    """A command has its words with the variables filled in, and the environment that the script gives it."""

    line: int
    words: list[Word]
    environment: dict[str, Word]
    folder: Word  # that `cd` has led to; empty if the script has none


@dataclass(frozen=True)
class _RawWord:
    text: str  # as it is written, with its quotes
    line: int


class _UnresolvedError(Exception):
    """This is raised for a part of a word that only a shell could work out."""


def read_commands(path: Path) -> list[Command]:
    """Returns a script's commands in order, apart from those that only set variables."""
    shell = _Shell()
    for words, is_conditional in _statements(path):
        shell.read(words, is_conditional)
    return shell.commands


def _statements(path: Path) -> Iterator[tuple[list[_RawWord], bool]]:
    """Yields the words of each statement, and whether it depends on a test before it, as in `[ a ] && b`."""
    words: list[_RawWord] = []
    is_conditional = False
    line = 1
    for token in _TOKEN.finditer(read_script(path) + "\n\n"):
        if token["unclosed"]:
            opening = "a bracket after $" if token[0] == "$" else f"the quote {token[0]}"
            raise InputError(f"{path}, line {line}: {opening} is never closed.\n  Close it, or remove it.")
        if token["word"]:
            words.append(_RawWord(token[0], line))
        elif token["end"] and words:
            yield words, is_conditional
            is_conditional = token[0] == "||" or (token[0] == "&&" and words[0].text in ("[", "[[", "test"))
            words = []
        line += token[0].count("\n")


class _Shell:
    """This follows a script's variables from one statement to the next, and collects its commands."""

    def __init__(self) -> None:
        self.variables: dict[str, Word] = {"HOME": str(Path.home()), "PWD": str(Path.cwd()), "@": "", "*": ""}
        self.exported: list[str] = []
        self.depth = 0  # of conditions, loops and functions
        self.folder: Word = ""
        self.has_read_a_file = False  # with `source`, which may have set any variable
        self.commands: list[Command] = []

    def read(self, words: list[_RawWord], is_conditional: bool) -> None:
        """Applies a statement to the variables, or records it as a command."""
        while words and words[0].text in _KEYWORDS:
            keyword, *words = words
            self.depth += _DEPTHS.get(keyword.text, 0)
            if keyword.text == "for" and words:
                self.variables[words[0].text] = Unresolved(f"line {keyword.line}")
        if not words:
            return
        first, *rest = words
        if first.text == "unset":
            self.variables |= {word.text: "" for word in rest}
            self.exported = [name for name in self.exported if name not in {word.text for word in rest}]
            return
        if first.text == "export":
            self.exported += [word.text.partition("=")[0] for word in rest]
        if first.text in ("export", "local", "readonly", "declare"):
            words = [word for word in rest if _ASSIGNMENT.fullmatch(word.text)]
        elif first.text in ("env", "nohup", "time", "exec"):
            self.read(rest, is_conditional)
            return
        assignments = list(takewhile(lambda word: _ASSIGNMENT.fullmatch(word.text), words))
        if len(assignments) == len(words):
            for word in assignments:
                self.variables |= self._assigned(word, is_certain=not (self.depth or is_conditional))
            return
        environment = {name: self.variables[name] for name in self.exported if name in self.variables}
        for word in assignments:
            environment |= self._assigned(word, is_certain=True)
        command = words[len(assignments) :]
        fields = [field for word in command for field in self._fields(word, splits=True)]
        self.commands.append(Command(command[0].line, fields, environment, self.folder))
        self._follow(fields, Unresolved(f"line {command[0].line}"), is_certain=not (self.depth or is_conditional))

    def _follow(self, fields: list[Word], unresolved: Unresolved, is_certain: bool) -> None:
        """Notes what `cd` does to the folder, and what `source` may do to the variables."""
        match fields:
            case ["cd" | "pushd", str(target)] if is_certain and isinstance(self.folder, str):
                self.folder = os.path.join(self.folder, target)
            case ["cd" | "pushd" | "popd", *_]:
                self.folder = unresolved
            case ["source" | ".", file, *_] if not _ACTIVATION.search(str(file)):
                self.variables |= dict.fromkeys(self.variables.keys() - {"HOME", "@", "*"}, unresolved)
                self.has_read_a_file = True

    def _assigned(self, word: _RawWord, is_certain: bool) -> dict[str, Word]:
        """Returns the variable that a word such as A=1 sets, with its value."""
        name, _, text = word.text.partition("=")
        if name.endswith("+"):
            name = name.removesuffix("+")
            text = f"${{{name}}}{text}"
        if not is_certain or text.startswith("("):
            return {name: Unresolved(f"line {word.line}")}
        return {name: next(iter(self._fields(_RawWord(text, word.line), splits=False)), "")}

    def _fields(self, word: _RawWord, splits: bool) -> list[Word]:
        """Returns what a word becomes. With `splits`, a variable outside quotes gives a field for each of its words."""
        if word.text in ('"$@"', '"${@}"'):  # the script is taken to be run without arguments
            return []
        try:
            quoted = re.sub(_PIECE, lambda piece: self._quoted(piece[0], splits), word.text, flags=re.DOTALL)
        except _UnresolvedError:
            flag = re.match(r"(--[\w-]+)=", word.text) if splits else None  # only its value is not known
            return [*(flag.groups() if flag else ()), Unresolved(f"line {word.line}")]
        return list(shlex.split(quoted))

    def _quoted(self, piece: str, splits: bool) -> str:
        """Returns a piece of a word with its variables filled in, and quoted for shlex."""
        if piece.startswith("'"):
            return piece
        if piece.startswith('"'):
            special = rf'\\[\n$`"\\]|{_EXPANSION}'
            return shlex.quote(re.sub(special, lambda found: self._text(found[0]), piece[1:-1]))
        if len(piece) == 1:
            return shlex.quote(piece)
        text = self._text(piece)
        if splits and not piece.startswith("\\"):
            return re.sub(r"\S+", lambda field: shlex.quote(field[0]), text)
        return text and shlex.quote(text)

    def _text(self, piece: str) -> str:
        """Returns the character that a backslash escapes, the result of arithmetic, or a variable's value."""
        if piece.startswith("\\"):
            return piece[1:].strip("\n")
        arithmetic = _ARITHMETIC.fullmatch(piece)
        if arithmetic:
            formula = re.sub(
                r"\$?\{?([A-Za-z_]\w*)\}?", lambda name: self._text(f"${name[1]}"), "".join(arithmetic.groups(""))
            )
            return str(_whole_number(formula))
        variable = _VARIABLE.fullmatch(piece)
        if variable is None:
            raise _UnresolvedError
        value = self.variables.get(variable["name"])
        if value is None and self.has_read_a_file:
            raise _UnresolvedError
        if value is None or (variable["colon"] and value == ""):
            value = variable["default"] and re.sub(_EXPANSION, lambda inner: self._text(inner[0]), variable["default"])
        if not isinstance(value, str):
            raise _UnresolvedError
        return value


def _whole_number(formula: str) -> int:
    """Works out a sum, a difference, a product or a quotient of whole numbers."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.BinOp(left, operation, right):
                result = calculated(value(left), operation, value(right))
                if isinstance(result, int) and result >= 0:  # below 0, the shell rounds the other way
                    return result
        raise _UnresolvedError

    try:
        return value(ast.parse(formula.replace("\\*", "*").replace("/", "//").strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise _UnresolvedError from error
