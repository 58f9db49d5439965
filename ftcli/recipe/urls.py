"""Keeping the passwords and tokens in a URL out of what is stored and shown."""

import re

MASK = "***"
_URL = re.compile(r"\b[a-z][a-z0-9+]*://[^\s\"]+")
# A query's value is kept only if it says how to fetch the file, and not who may.
_HARMLESS = {"alt", "dl", "download", "export", "format", "gid", "inline", "output", "raw", "ref", "revision", "sheet"}


def without_secrets(url: str) -> str:
    """As a name: with no user and no query."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url)


def masked(text: str) -> str:
    """Each URL in the text keeps its form, with MASK for what may be secret."""

    def mask_value(pair: re.Match[str]) -> str:
        name, equals, _ = pair[0].partition("=")
        return pair[0] if name in _HARMLESS else f"{name}={MASK}" if equals else MASK

    def mask_url(url: re.Match[str]) -> str:
        address, mark, query = re.sub(r"(?<=//)[^/]*@", f"{MASK}@", url[0]).partition("?")
        return address + mark + re.sub(r"[^&]+", mask_value, query)

    return _URL.sub(mask_url, text)
