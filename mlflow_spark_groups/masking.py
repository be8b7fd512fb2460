"""Keeping parameters that are named like secrets out of what people read."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

MASK = "***"
_SECRET = re.compile(
    r"(^|_)(secrets?|credentials?|pass(word|wd|phrase)s?)(_|$)"
    r"|(password|secret|(^|_)(pwd|auth|authorization|connection_string|(api|auth|access)?token)"
    r"|(^|_)(api|access|account|private|secret|license|signing|subscription)_?key(_id)?)s?$"
)
_NOT_SECRET = re.compile(r"(^|_)(tokens|(pad|unk|bos|eos|sep|cls|mask|oov)_token)$")
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/@\s]+(?=@)")
_ASSIGNMENT = re.compile(r"""([\w-]+)(['"]?\s*[=:]\s*)(b?'(?:\\.|[^'\\])*'|b?"(?:\\.|[^"\\])*")""")


def is_secret(name: Any) -> bool:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", str(name)).lower()
    return bool(_SECRET.search(words)) and not _NOT_SECRET.search(words)


def mask(value: Any) -> Any:
    """A copy of a dict of parameters, or of one value, with secrets hidden at any depth."""
    if isinstance(value, Mapping):
        return {name: MASK if v is not None and is_secret(name) else mask(v) for name, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(mask, value))
    if isinstance(value, str):
        return _URL_PASSWORD.sub(rf"\1{MASK}", value)
    if isinstance(value, partial):
        return partial(value.func, *mask(value.args), **mask(value.keywords))
    if hasattr(value, "get_params") and not isinstance(value, type):
        with suppress(Exception):  # the text of an estimator that cannot be copied is still searched
            parameters, masked = mask(value.get_params(deep=False)), copy.copy(value)
            vars(masked).update({name: v for name, v in parameters.items() if name in vars(masked)})
            value = masked
    text = repr(value)
    hidden = _ASSIGNMENT.sub(lambda m: f"{m[1]}{m[2]}{MASK!r}" if is_secret(m[1]) else m[0], text)
    return value if hidden == text else _Text(hidden)


class _Text(str):
    __repr__ = str.__str__


def describe(estimator: Any) -> str:
    return getattr(estimator, "__name__", None) or mask(repr(mask(estimator)))
