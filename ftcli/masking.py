"""Takes passwords and tokens out of text. recipe/privacy.py says which of a recipe's values go through this."""

import re

MASK = "***"
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s\"\0]+")
# A user's name, or a name and a password, which may have a slash. A host's port is not a password.
_LOGIN = re.compile(r"(?<=//)([^/]*|[^/:@?]*:(?!\d*/)[^@?]*)@")
# A query's value is kept only if it says how to fetch the file, and not who may.
_HARMLESS = {"alt", "dl", "download", "export", "format", "gid", "inline", "output", "raw", "ref", "revision", "sheet"}
_SECRET_NAME = r"api[-_]key|password|(?:client[-_])?secret|(?:(?:access|api|auth|hf)[-_])?token"
_SECRET_FLAG = re.compile(rf"(--(?:{_SECRET_NAME}))(=[^\s\0]+|(?:[\s\0][^-\s\0][^\s\0]*)+)")


def without_secrets(url: str) -> str:
    """Returns the URL as a name, with no login and no query."""
    return _LOGIN.sub("", url).partition("?")[0]


def masked(text: str) -> str:
    """Puts MASK in place of each URL's login and query values, and of the value of a flag such as --api-key."""
    return _SECRET_FLAG.sub(_mask_flag, _URL.sub(_mask_url, text))


def masked_arguments(arguments: list[str]) -> list[str]:
    """Returns a command's arguments with their secrets masked, even where a flag's value is the next argument."""
    if not arguments:
        return []
    return masked("\0".join(arguments)).split("\0")


def _mask_url(url: re.Match[str]) -> str:
    address, mark, query = _LOGIN.sub(f"{MASK}@", url[0]).partition("?")
    return address + mark + re.sub(r"[^&]+", _mask_query_value, query)


def _mask_query_value(pair: re.Match[str]) -> str:
    name, equals, _ = pair[0].partition("=")
    if name in _HARMLESS:
        return pair[0]
    if not equals:
        return MASK
    return f"{name}={MASK}"


def _mask_flag(flag: re.Match[str]) -> str:
    name, values = flag.groups()
    return f"{name}{values[0]}{MASK}"  # the first character is the separator
