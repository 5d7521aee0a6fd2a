"""Makes obstore's clients, from a chain's address and the environment."""

import contextlib
import importlib
import importlib.util
import math
import os
import re
import sys
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

from pulseloco._errors import ArgumentError
from pulseloco._storage.urls import Address

_SETTING = re.compile(r"AWS_|AZURE_|GOOGLE_|SERVICE_ACCOUNT|SSL_CERT_|PULSELOCO_STORE_|\w+_PROXY$")
_SECRET = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|_PROXY$")
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
# These come before the files in ~/.aws.
_AWS_SOURCES = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")

_inherited: list[object] = []  # what a forked child must neither use nor free
_import_lock = threading.Lock()
_module: Any = None
_is_runtime_lost = False


def _take_modules() -> dict[str, Any]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "obstore"]
    return {name: sys.modules.pop(name) for name in names}


def _import_second_copy() -> Any:
    """Import obstore once more, from a copy of its library, which then starts its own threads.

    In a forked child, a call into the first copy would wait for ever for the parent's threads.
    """
    originals = _take_modules()
    try:
        name = "obstore._obstore"
        library = Path(originals[name].__file__)
        # It stays open, since the loader knows a library by its path.
        descriptor = os.memfd_create(library.name)
        with open(descriptor, "wb", closefd=False) as copy:
            copy.write(library.read_bytes())
        loader = type(originals[name].__loader__)(name, f"/proc/self/fd/{descriptor}")
        spec: Any = importlib.util.spec_from_loader(name, loader)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
        return importlib.import_module("obstore")
    except (ImportError, OSError, KeyError) as error:
        raise ArgumentError(
            f"obstore cannot be used in this forked process; start it with spawn instead ({error})"
        ) from None
    finally:
        _inherited.append(_take_modules())
        sys.modules.update(originals)


def _obstore() -> Any:
    global _module
    with _import_lock:
        if _module is None and _is_runtime_lost:
            _module = _import_second_copy()
        elif _module is None:
            if importlib.util.find_spec("obstore") is None:
                raise ArgumentError("a chain's URL needs obstore; run: pip install obstore")
            _module = importlib.import_module("obstore")
        return _module


def _after_fork() -> None:
    global _import_lock, _module, _is_runtime_lost
    _import_lock, _module, _is_runtime_lost = threading.Lock(), None, "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


def _settings() -> dict[str, str]:
    names = [name for name in os.environ if _SETTING.match(name.upper())]
    return {name: os.environ.get(name, "") for name in names}


def _is_true(setting: str | None) -> bool:
    return (setting or "").lower() in ("1", "true", "on", "yes", "y")


def _aws_files() -> list[str]:
    return [
        os.path.expanduser(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")),
        os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")),
    ]


def _modified(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


def _timeout(settings: dict[str, str]) -> timedelta:
    seconds = math.nan
    with contextlib.suppress(ValueError):
        seconds = float(settings.get("PULSELOCO_STORE_TIMEOUT") or 60)
    # A request is retried with its first signature, which lasts a quarter of an hour.
    if not 0.1 <= seconds <= 900:
        raise ArgumentError("PULSELOCO_STORE_TIMEOUT must be a number of seconds, from 0.1 to 900")
    return timedelta(seconds=seconds)


class Clients:
    """One chain's clients, for as long as the process and its settings stay the same."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._settings = _settings()
        self._process = os.getpid()
        self._files: dict[str, int | None] = {}
        self._usual: Any = None
        self._for_uploads: Any = None
        self.secrets = set(address.secrets())
        for name, value in self._settings.items():
            if _SECRET.search(name.upper()):
                self.secrets.update(re.split(r"[&=@]", value), [value])

    def renewed(self) -> "Clients":
        if self._process != os.getpid():
            _inherited.append(self)
        elif self._settings == _settings() and all(
            _modified(path) == time for path, time in self._files.items()
        ):
            return self
        return Clients(self._address)

    def _uses_profile(self) -> bool:
        settings = self._settings
        if any(map(settings.get, _AWS_SOURCES)) or _is_true(settings.get("AWS_SKIP_SIGNATURE")):
            return False
        self._files = {path: _modified(path) for path in _aws_files()}
        has_keys, has_config = map(os.path.exists, _aws_files())
        if importlib.util.find_spec("boto3"):
            return bool(settings.get("AWS_PROFILE")) or has_keys or has_config
        if settings.get("AWS_PROFILE") or has_keys:
            raise ArgumentError(
                "AWS_PROFILE and ~/.aws/credentials need boto3; run: pip install boto3, or set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        return False

    def _profile(self) -> dict[str, Any]:
        """Return the credentials, the region and the endpoint that boto3 would use."""
        session = importlib.import_module("botocore.session").Session()
        # boto3 renews temporary keys ten minutes before they expire, at the latest.
        provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider(
            session, ttl=timedelta(minutes=9)
        )
        secrets = self.secrets

        def provide() -> Any:
            found = provider()
            secrets.update(value for value in found.values() if isinstance(value, str))
            return found

        found: dict[str, Any] = {"credential_provider": provide}
        if region := self._settings.get("AWS_REGION") or session.get_config_variable("region"):
            found["region"] = region
        if {"endpoint_url", "services"} & session.get_scoped_config().keys():
            found["endpoint"] = session.create_client("s3").meta.endpoint_url
        return found

    def _config(self) -> dict[str, Any]:
        """What obstore does not read from the environment by itself."""
        if self._address.scheme != "s3":
            return {}
        # Not every store that speaks S3 can delete in bulk.
        return {"disable_bulk_delete": True} | (self._profile() if self._uses_profile() else {})

    def _bucket_options(self, config: dict[str, Any]) -> dict[str, Any]:
        scheme, settings = self._address.scheme, self._settings
        endpoints = [config.get("endpoint"), *map(settings.get, _ENDPOINTS[scheme])]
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

    def _make(self, **options: Any) -> Any:
        address, stores, timeout = self._address, _obstore().store, _timeout(self._settings)
        retries = {
            "max_retries": 1000,
            "retry_timeout": timeout * 0.75,
            "backoff": {"init_backoff": timeout / 600, "max_backoff": timeout / 12, "base": 2},
        }
        if address.is_web:
            options["allow_http"] = address.scheme == "http"
            if address.login:
                options["default_headers"] = {"authorization": f"Basic {address.basic_token}"}
            url = address.public + (f"?{address.query}" if address.query else "")
            return stores.HTTPStore(url, client_options=options, retry_config=retries)
        kind = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}
        config = self._config()
        return kind[address.scheme](
            address.host,
            prefix=address.path or None,
            client_options=options | self._bucket_options(config),
            retry_config=retries,
            **config,
        )

    def usual(self) -> Any:
        """It gives up on a silent server, and lets a slow download take its time."""
        if self._usual is None:
            timeout = _timeout(self._settings)
            self._usual = self._make(read_timeout=timeout / 3, timeout=timeout * 60)
        return self._usual

    def for_uploads(self) -> Any:
        """A server is silent while a request is sent, so only the whole time can be limited."""
        if self._for_uploads is None:
            self._for_uploads = self._make(timeout=_timeout(self._settings) * 5)
        return self._for_uploads
