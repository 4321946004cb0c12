"""Keeps the passwords in URLs out of files and messages."""

from __future__ import annotations

import re
from urllib.parse import quote, quote_plus, unquote, unquote_plus

HIDDEN = "***"

# People leave `@`, `/` and `#` in a password unescaped, so it runs to the last `@` before a query.
# Digits that lead up to a query are a port.
_USER_INFO = re.compile(r"(://[^:/\s]*:)(?!\d+(?:/[^@?]*)?\?)([^@]+(?:@[^@?\s]*)*)(?=@)")
_QUERY = re.compile(
    r"((?:[?&;]|%3B)[\w.-]{0,40}(?:password|passwd|pwd|secret|token|key|signature|sig)(?:=|%3D))"
    r"((?:(?!%3B)[^&\s])+)",
    re.IGNORECASE,
)


def hide_password(url: str) -> str:
    """The URL with `***` for its password, whether before the host or in the query."""
    if "://" in url:
        for pattern in (_USER_INFO, _QUERY):
            url = pattern.sub(rf"\1{HIDDEN}", url)
    return url


def scrub(text: str, url: str) -> str:
    """The text without the URL's password, escaped or not."""
    spellings = {
        spelling
        for pattern in (_USER_INFO, _QUERY)
        for _, password in pattern.findall(url)
        for bare in (password, unquote(password), unquote_plus(password))
        # A driver takes what follows an unescaped `@` for the host, and names it in its error.
        for spelling in (bare, quote(bare, safe=""), quote_plus(bare), password.split("@", 1)[-1])
        if spelling
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, HIDDEN)
    return text
