"""Turns obstore's exceptions into one short line that has no secret.

obstore's own text quotes the whole URL and the server's reply, which may echo a credential that
only obstore has seen. So nothing is taken from a reply but its status and its error code.
"""

import http
import re
import urllib.parse
from collections.abc import Iterable

_ADVICE = {
    301: "check the region",
    401: "check the credentials",
    403: "check the credentials and their permissions",
}
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_NETWORK_CAUSES = (
    (r"InvalidCertificate\(\s*(\w+)", r"the server's certificate is not trusted (\1)"),
    (r"dns error", "the host's name cannot be resolved"),
    (r'Os \{[^}]*message: "([^"]*)"', r"\1"),
    (r"TimedOut|kind: Timeout", "the server did not answer in time"),
    (r"Incomplete(Message|Body)|UnexpectedEof", "the server closed the connection early"),
    (r"BareRedirect", "the bucket is in another region; set AWS_REGION"),
)
_SHORTEST_SECRET = 4  # to hide a shorter value, such as the 1 of v=1, would only garble the message


def http_status(error: BaseException) -> int | None:
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def _error_code(error: BaseException) -> str:
    found = re.search(r"<Code>([A-Za-z]{1,48})</Code>", str(error))
    return found[1] if found else ""


def is_missing_object(error: BaseException) -> bool:
    return (
        isinstance(error, FileNotFoundError)
        and http_status(error) == 404
        and _error_code(error) not in _NO_BUCKET
    )


def ignored_range(error: BaseException) -> bool:
    return re.search(r"RangeNotSupported|NotPartial", str(error)) is not None


def _refusal(status: int, code: str) -> str:
    phrase = next((each.phrase for each in http.HTTPStatus if each == status), "")
    advice = "there is no such bucket" if code in _NO_BUCKET else _ADVICE.get(status)
    return f"HTTP {status} {code or phrase}".rstrip() + (f"; {advice}" if advice else "")


def _cause(error: BaseException) -> str:
    text = str(error)
    if status := http_status(error):
        return _refusal(status, _error_code(error))
    if ignored_range(error):
        return "the server does not support range requests, which pulseloco needs"
    for pattern, template in _NETWORK_CAUSES:
        if found := re.search(pattern, text):
            return found.expand(template)
    line = text.partition("\n")[0]
    line = re.sub(r"^Generic \w+ error: |Error performing [A-Z]+ .*? - ", "", line)
    return re.sub(r"""\w+://\S+|["`].*["`]|\{.*\}""", "...", line) or type(error).__name__


def describe(error: BaseException, secrets: Iterable[str]) -> str:
    cause = _cause(error)
    if "TokenRequest" in str(error) or re.search(r"/latest/api/token|/oauth2/", str(error)):
        cause = f"cannot get credentials: {cause}"
    if retries := re.search(r"after (\d+) retries", str(error)):
        cause += f" (tried {int(retries[1]) + 1} times)"
    spellings = {
        spelling
        for each in secrets
        for spelling in (each, urllib.parse.unquote(each), urllib.parse.quote(each, safe=""))
        if len(spelling) >= _SHORTEST_SECRET
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        cause = cause.replace(spelling, "***")
    return " ".join(cause.split())
