"""Turns obstore's exceptions into one short line that has no secret.

obstore's own text quotes the whole URL and the server's reply, which may echo a credential that
only obstore has seen. So nothing is taken from a reply but its status and its error code.
"""

import http.client
import urllib.parse
from collections.abc import Iterable

from pulseloco._native.errors import PulseError

_SHORTEST_SECRET = 4  # to hide a shorter value, such as the 1 of v=1, would only garble the message
_BAD_SETTINGS = ("AuthorizationHeaderMalformed", "InvalidBucketName", "InvalidToken")


def http_status(error: BaseException) -> int | None:
    """The status of the reply that caused the error. obstore gives it only in its message."""
    digits = str(error).partition("status code: ")[2][:3]
    return int(digits) if digits.isdecimal() else None


def _code(error: BaseException) -> str:
    return str(error).partition("<Code>")[2].partition("</Code>")[0]


def lacks_bucket(error: BaseException) -> bool:
    return _code(error) in ("NoSuchBucket", "ContainerNotFound")


def is_permanent(error: BaseException) -> bool:
    """Whether the store would refuse the same request again."""
    if http_status(error) in (401, 403):
        return _code(error) != "RequestTimeTooSkewed"  # as after the process was paused
    return lacks_bucket(error) or _code(error) in _BAD_SETTINGS


def _cause(error: BaseException) -> str:
    text = str(error)
    if status := http_status(error):
        code = _code(error)
        reason = code[:48] if code.isalpha() else http.client.responses.get(status, "")
        advice = "; check the credentials and their permissions" if status in (401, 403) else ""
        return f"HTTP {status} {reason}{advice}"
    line = text.partition("\n")[0].rpartition(" - ")[2]
    if "HTTP error: " in line.removeprefix("Generic HTTP"):
        # The connection failed. Only the innermost of the errors that obstore lists says why.
        words = (word.strip('(){}[],"') for word in text.rpartition("source: ")[2].split())
        return "the connection failed: " + " ".join(word for word in words if "::" not in word)
    for opening in ('"', "`", "'", "{", "://"):  # what follows may come from a reply or a setting
        line, found, _ = line.partition(opening)
        line += "..." if found else ""
    return line or type(error).__name__


def describe(error: BaseException, secrets: Iterable[str]) -> str:
    if isinstance(error, PulseError):
        return str(error)
    cause = _cause(error)
    if "token request" in str(error) or "/latest/api/token" in str(error):
        cause = f"cannot get credentials: {cause}"
    spellings = {
        spelling
        for each in secrets
        for spelling in (each, urllib.parse.unquote(each), urllib.parse.quote(each, safe=""))
        if len(spelling) >= _SHORTEST_SECRET
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        cause = cause.replace(spelling, "***")
    return " ".join(cause.split())
