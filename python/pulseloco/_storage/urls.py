"""Parses the URL of a chain or a run, and sets its secrets apart. No error here quotes a URL."""

import base64
import dataclasses
import re
import urllib.parse

from pulseloco._native.errors import ArgumentError

_BUCKET_SCHEMES = ("s3", "gs", "az")
_WEB_SCHEMES = ("http", "https")
_KNOWN = "|".join((*_BUCKET_SCHEMES, *_WEB_SCHEMES, "file"))
_LIKE_A_URL = re.compile(
    rf"""://
    | ^[^\w/]*[a-z][\w+.-]+:[/\\]         # s3:/bucket, which pathlib makes of s3://bucket
    | [/=]\s*({_KNOWN}):(/|$)             # the same, after a folder or an option
    | ^[^\w/]*({_KNOWN})(:|//[^/]*@)      # s3:bucket, or https//user:password@host
    | ^(//)?[^/]*:[^/]*@[^/]*[./:]        # user:password@host/path
    | \?[\w-]+=                           # host/path?signature=...
    """,
    re.IGNORECASE | re.VERBOSE,
)


@dataclasses.dataclass(frozen=True)
class Address:
    """`host` is a bucket, a container, or a web server. `path` has no slash at either end."""

    scheme: str
    host: str
    path: str
    query: str = dataclasses.field(default="", repr=False)
    login: str = dataclasses.field(default="", repr=False)  # user:password, percent-encoded

    @property
    def is_web(self) -> bool:
        return self.scheme in _WEB_SCHEMES

    @property
    def public(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}".rstrip("/")

    @property
    def basic_token(self) -> str:
        login = self.login if ":" in self.login else f"{self.login}:"
        return base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()

    def secrets(self) -> list[str]:
        parts = [self.basic_token, *self.login.split(":", 1)] if self.login else []
        return parts + [field.split("=", 1)[-1] for field in self.query.split("&")]


def is_url(text: str) -> bool:
    """Whether the text was meant for a URL, even a malformed one.

    Taken for a path, that would send a chain to the local disk, and messages would quote it.
    """
    return _LIKE_A_URL.search(text) is not None


def directory_of(url: str) -> str | None:
    """Return the path of a file:// URL, or None for any other scheme."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() != "file":
        return None
    host, slash, path = rest.partition("/")
    path = urllib.parse.unquote(slash + path, errors="surrogateescape")
    if host not in ("", "localhost") or not path or "\0" in path:
        raise ArgumentError("a file:// URL must have an absolute path, as file:///data/run has")
    return path


def _in_bucket(scheme: str, rest: str) -> Address:
    """The path is taken literally, as the clouds' own tools take it."""
    bucket, _, path = rest.partition("/")
    if not re.fullmatch(r"[A-Za-z0-9._-]+", bucket) or "?" in path:
        raise ArgumentError(
            f"the URL must be {scheme}://BUCKET/PATH, without a login, a port or a query; "
            "credentials and the endpoint come from the environment"
        )
    path = path.rstrip("/")
    if path and {"", ".", ".."} & set(path.split("/")):
        raise ArgumentError(f'the path of the {scheme}:// URL has an empty part, "." or ".."')
    return Address(scheme, bucket, path)


def _on_web(scheme: str, rest: str) -> Address:
    place, _, query = rest.partition("#")[0].partition("?")
    authority, _, path = place.partition("/")
    login, _, host = authority.rpartition("@")
    # A / ? or # in a password would make its start look like the host, and the rest like the path.
    is_cut = "@" in rest.removeprefix(authority)
    if is_cut or not re.fullmatch(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?", host):
        raise ArgumentError(
            f"the URL must be {scheme}://[USER:PASSWORD@]HOST[:PORT]/PATH[?QUERY]; percent-encode "
            "any / ? # or @ in the password, and any @ after the host"
        )
    return Address(scheme, host, path.rstrip("/"), query, login)


def parse(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _BUCKET_SCHEMES + _WEB_SCHEMES:
        raise ArgumentError(
            "the URL must start with s3://, gs://, az://, https://, http:// or file://, with "
            "nothing before that. Pass it as a string, since pathlib drops one of the slashes"
        )
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", rest):
        raise ArgumentError(f"the {scheme}:// URL has a control character, or is not UTF-8")
    return (_on_web if scheme in _WEB_SCHEMES else _in_bucket)(scheme, rest)
