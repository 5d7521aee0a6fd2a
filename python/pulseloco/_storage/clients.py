"""Makes obstore's clients, from an address and the environment."""

import contextlib
import importlib
import importlib.util
import math
import os
import re
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from pulseloco._native.errors import ArgumentError
from pulseloco._storage.urls import Address

SETTING_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "SERVICE_ACCOUNT", "SSL_CERT_", "PULSELOCO_STORE_")
_SECRET = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|_PROXY$")
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
# These come before the files in ~/.aws.
_AWS_SOURCES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")

# obstore's threads start once in a process. A forked child would wait for them for ever.
_is_forked_with_obstore = False


def _after_fork() -> None:
    global _is_forked_with_obstore
    _is_forked_with_obstore = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


def _settings() -> dict[str, str]:
    return {
        name: os.environ.get(name, "")  # another thread may have removed it
        for name in os.environ
        if name.upper().startswith(SETTING_PREFIXES) or name.upper().endswith("_PROXY")
    }


def _is_true(setting: str | None) -> bool:
    return (setting or "").lower() in ("1", "true", "on", "yes", "y")


def _aws_files() -> dict[str, int]:
    """Those that exist, and when they last changed."""
    found = {}
    for name, usual in (("SHARED_CREDENTIALS", "credentials"), ("CONFIG", "config")):
        path = os.path.expanduser(os.environ.get(f"AWS_{name}_FILE", f"~/.aws/{usual}"))
        with contextlib.suppress(OSError):
            found[path] = os.stat(path).st_mtime_ns
    return found


def _timeout(settings: dict[str, str]) -> timedelta:
    seconds = math.nan
    with contextlib.suppress(ValueError):
        seconds = float(settings.get("PULSELOCO_STORE_TIMEOUT") or 60)
    # A request is retried with its first signature, which lasts a quarter of an hour.
    if not 0.1 <= seconds <= 900:
        raise ArgumentError("PULSELOCO_STORE_TIMEOUT must be a number of seconds, from 0.1 to 900")
    return timedelta(seconds=seconds)


class Clients:
    """One address's clients, for as long as the settings stay the same."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._settings, self._files = _settings(), _aws_files()
        self._made: dict[tuple[bool, bool], Any] = {}
        self._made_at = time.monotonic()
        self._probing: Any = None
        self.has_conditional_writes = (
            address.scheme != "s3" or self._settings.get("AWS_CONDITIONAL_PUT") != "disabled"
        )
        self.has_seen_conflict = False  # which proves that the store honours a write's condition
        self.secrets = set(address.secrets())
        for name, value in self._settings.items():
            if _SECRET.search(name.upper()):
                self.secrets.update(re.split(r"[&=@]", value), [value])

    def renewed(self) -> "Clients":
        if _is_forked_with_obstore:
            raise ArgumentError(
                "a URL cannot be used in a process that was forked after obstore was imported; "
                "start the process with spawn"
            )
        is_current = (self._settings, self._files) == (_settings(), _aws_files())
        return self if is_current else Clients(self._address)

    def _credentials(self, session: Any) -> Any:
        from obstore.auth.boto3 import Boto3CredentialProvider

        # boto3 renews temporary keys ten minutes before they expire, at the latest.
        provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
        secrets = self.secrets

        def provide() -> Any:
            found = provider()
            secrets.update(value for value in found.values() if isinstance(value, str))
            return found

        return provide

    def _profile(self) -> dict[str, Any]:
        """Return the keys, region and endpoint that the environment lacks, as boto3 finds them."""
        get = self._settings.get
        given = {
            "aws_access_key_id": any(map(get, _AWS_SOURCES)) or _is_true(get("AWS_SKIP_SIGNATURE")),
            "region": get("AWS_REGION") or get("AWS_DEFAULT_REGION"),
            "endpoint_url": any(map(get, _ENDPOINTS["s3"])),
        }
        lacking = [name for name, value in given.items() if not value]
        files = [Path(path) for path in self._files if os.access(path, os.R_OK)]
        if not lacking or not (files or get("AWS_PROFILE")):
            return {}
        if not importlib.util.find_spec("boto3"):
            text = "".join(file.read_text(errors="replace") for file in files).lower()
            if get("AWS_PROFILE") or any(name in text for name in lacking):
                raise ArgumentError(
                    "AWS_PROFILE and the files in ~/.aws need boto3; run: pip install boto3"
                )
            return {}
        session = importlib.import_module("botocore.session").Session()
        found: dict[str, Any] = {}
        if "aws_access_key_id" in lacking:
            found["credential_provider"] = self._credentials(session)
        if region := get("AWS_REGION") or session.get_config_variable("region"):
            found["region"] = region
        names = session.get_scoped_config().keys()
        if "endpoint_url" in lacking and names & {"endpoint_url", "services"}:
            # This client sends nothing. With keys of its own, it does not look for any.
            unused = {"aws_access_key_id": "-", "aws_secret_access_key": "-"}
            found["endpoint"] = session.create_client("s3", region, **unused).meta.endpoint_url
        return found

    def _bucket_options(self, config: dict[str, Any]) -> dict[str, Any]:
        scheme, settings = self._address.scheme, self._settings
        endpoints = [config.get("endpoint"), *map(settings.get, _ENDPOINTS[scheme])]
        if any(each and not re.fullmatch(r"(?i)https?://\S+", each) for each in endpoints):
            raise ArgumentError("its endpoint must be an https:// or http:// URL, with no spaces")
        options: dict[str, Any] = {
            "allow_http": any((each or "").lower().startswith("http://") for each in endpoints)
            or _is_true(settings.get(f"{_PREFIXES[scheme]}_ALLOW_HTTP"))
            or (scheme == "az" and _is_true(settings.get("AZURE_STORAGE_USE_EMULATOR")))
        }
        if scheme == "s3" and (bundle := settings.get("AWS_CA_BUNDLE")):
            if not os.access(bundle, os.R_OK):
                raise ArgumentError("AWS_CA_BUNDLE names a file that cannot be read")
            options["root_certificate"] = Path(bundle).read_bytes()
        return options

    def _make(self, options: Any, retries: Any) -> Any:
        from obstore import store as stores

        address = self._address
        if address.is_web:
            options["allow_http"] = address.scheme == "http"
            if address.login:
                options["default_headers"] = {"authorization": f"Basic {address.basic_token}"}
            url = address.public + (f"?{address.query}" if address.query else "")
            return stores.HTTPStore(url, client_options=options, retry_config=retries)
        kind: Any = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}
        # obstore reads the environment itself, but not ~/.aws. Not every S3 store deletes in bulk.
        config = {"disable_bulk_delete": True} | self._profile() if address.scheme == "s3" else {}
        return kind[address.scheme](
            address.host,
            prefix=address.path or None,
            client_options=options | self._bucket_options(config),
            retry_config=retries,
            **config,
        )

    def client(self, *, is_upload: bool = False, retries: bool = True) -> Any:
        """An upload is a request that takes long to send."""
        made = self._made  # `reconnect` may replace it
        if (is_upload, retries) not in made:
            timeout = _timeout(self._settings)
            if is_upload:
                # A server is silent while a request is sent, so only the whole time can be limited.
                options = {"timeout": timeout * 5}
                # The time for retries counts from the first attempt, so it must outlast two stalls.
                # Their number is what limits the wait for a dead server.
                most, first_pause, patience = 15, timeout / 30, timeout * 12
            else:
                # This gives up on a silent server, and lets a slow download take its time.
                options = {"read_timeout": timeout / 3, "timeout": timeout * 60}
                most, first_pause, patience = 1000, timeout / 600, timeout * 0.75
            policy = {
                "max_retries": most if retries else 0,
                "retry_timeout": patience,
                "backoff": {"init_backoff": first_pause, "max_backoff": timeout / 12, "base": 2},
            }
            made.setdefault((is_upload, retries), self._make(options, policy))
        return made[is_upload, retries]

    def reconnect(self, since: float) -> None:
        """Have later requests use no connection that is older than this time."""
        if self._made_at < since:
            self._made, self._made_at = {}, time.monotonic()

    @property
    def seconds_between_probes(self) -> float:
        return _timeout(self._settings).total_seconds() / 30

    def probing_client(self) -> Any:
        if self._probing is None:
            options = {"timeout": _timeout(self._settings) / 20}
            self._probing = self._make(options, {"max_retries": 0})
        return self._probing
