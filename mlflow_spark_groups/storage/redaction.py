"""Text without the secrets that URIs and other libraries' errors can hold."""

import os
import re

# In Azure's schemes, what precedes the @ is the container.
_LOGIN = re.compile(r"(?<!wasbs)(?<!abfss)://[^/\s]*@")
_QUERY = re.compile(r"\?[^\s?=]+=[^\s'\")]*")  # presigned URLs
_SECRET_NAME = re.compile("SECRET|PASSWORD|TOKEN$|ACCESS_KEY|CONNECTION_STRING")
_SHORTEST_SECRET = 6  # shorter values, such as "true", would blank out ordinary words


def redact(text: str) -> str:
    """Hide logins and queries in URIs."""
    return _QUERY.sub("?***", _LOGIN.sub("://***@", text))


def describe(error: BaseException) -> str:
    """An error's type and text. Libraries quote whole URLs, and headers that they find malformed."""
    text = f"{type(error).__name__}: {error}"
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    return redact(text).rstrip(". \n")
