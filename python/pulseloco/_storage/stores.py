"""Serves chains' URLs to the C library, through obstore, which also signs and retries requests."""

import contextlib
import ctypes
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pulseloco import _native
from pulseloco._native import signals as _signals
from pulseloco._native.errors import (
    BY_STATUS,
    AbortedError,
    ArgumentError,
    ConflictError,
    FileError,
    NotFoundError,
)
from pulseloco._storage import errors, urls
from pulseloco._storage.clients import Clients

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
MOST_PARTS = 10_000
_SMALL_UPLOAD = 1 << 18
_POLL_SECONDS = 0.05
_CONDITIONAL_WRITES = (
    "conditional writes (If-None-Match); if the chain has only one publisher, set "
    "AWS_CONDITIONAL_PUT=disabled"
)
_STATUS: dict[type, int] = {kind: status for status, kind in BY_STATUS.items()}

Result = TypeVar("Result")


class _Chain:
    def __init__(self, address: urls.Address, name: str) -> None:
        self.address = address
        self.name = name
        self.clients = Clients(address)
        self.is_stopped: Callable[[], object] | None = None
        # When the main thread's call is interrupted, this tells the threads that work for it.
        self.interruptions = 0


# C may call back for as long as the process lives, so nothing is ever removed from these.
_chains: dict[urls.Address, _Chain] = {}
_by_context: dict[int, _Chain] = {}
_names_taken: dict[str, urls.Address] = {}
# A threading.local would not do: on C's threads, it lasts only for one callback.
_last_errors: dict[int, "ctypes.Array[ctypes.c_char]"] = {}
_handler_depth = 0


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def handler_depth() -> int:
    """How many calls on this thread are waiting for a store, while a signal handler runs."""
    return _handler_depth if _on_main_thread() else 0


def _run_signal_handlers() -> bool:
    """On the main thread, return whether one has raised."""
    global _handler_depth
    _handler_depth += 1
    try:
        return _signals.interrupted()
    finally:
        _handler_depth -= 1


class _Request:
    """One callback's work."""

    def __init__(self, chain: _Chain) -> None:
        self.chain = chain
        self.clients = chain.clients = chain.clients.renewed()
        # The C library's own threads block signals.
        self._is_c_thread = not _on_main_thread() and signal.SIGINT in signal.pthread_sigmask(
            signal.SIG_BLOCK, ()
        )
        self._interruptions = chain.interruptions
        self.is_abandoned = False

    def _check(self) -> None:
        chain = self.chain
        if chain.is_stopped is not None:
            self.is_abandoned = bool(chain.is_stopped())
        elif self._is_c_thread:
            self.is_abandoned = chain.interruptions != self._interruptions
        else:
            self.is_abandoned = _run_signal_handlers()
            chain.interruptions += self.is_abandoned
        if self.is_abandoned:
            raise AbortedError("interrupted")

    def wait_for(self, work: Callable[[], Result]) -> Result:
        """Nothing can interrupt obstore, so the work gets a thread, which can be left behind.

        It must therefore touch nothing that C owns.
        """
        if not self._is_c_thread and not _on_main_thread():
            return work()
        results: list[Result] = []
        failures: list[BaseException] = []

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:
                failures.append(error)

        self._check()
        thread = threading.Thread(target=run, name="pulseloco-request", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # some versions of Python start no thread once the program is ending
            return work()
        thread.join(_POLL_SECONDS)
        while thread.is_alive():
            self._check()
            thread.join(_POLL_SECONDS)
        if failures:
            raise failures.pop()
        return results.pop()


def _name_in(url: bytes) -> str:
    return url.rpartition(b"/")[2].decode()


def _names(request: _Request, after: str) -> list[str]:
    client = request.clients.client()
    if not after:
        return [found["path"] for found in client.list_with_delimiter()["objects"]]
    # A listing that starts at a name also has all that is in subfolders. A chain's files start with
    # digits, so it can end at the first letter, except in S3's unsorted directory buckets.
    is_sorted = not request.chain.address.host.endswith("--x-s3")
    names = []
    for page in client.list(offset=after, chunk_size=50):
        names += [found["path"] for found in page]
        if request.is_abandoned or (is_sorted and names[-1][:1] > "9"):
            break
    return names


def _list(request: _Request, _folder: bytes, after: bytes, listed: Any, listing: int) -> None:
    for name in request.wait_for(lambda: _names(request, after.decode())):
        if name and "/" not in name and listed(listing, name.encode()):
            break


def _fetch(client: Any, name: str, offset: int, size: int) -> tuple[Any, int]:
    """Return a range's bytes, and the object's size."""
    from obstore.exceptions import NotSupportedError

    if size == 0:
        return b"", client.head(name)["size"]
    try:
        reply = client.get(name, options={"range": (offset, offset + size)})
    except Exception as error:
        # A server may refuse a range that is past the end, and ignore one that covers everything.
        is_ignored = isinstance(error, NotSupportedError) or "non-partial" in str(error)
        if not is_ignored and errors.http_status(error) != 416:
            raise
        whole = client.head(name)["size"]
        if whole <= offset:
            return b"", whole
        if offset > 0 or whole > size:
            raise FileError("the server does not support range requests") from None
        reply = client.get(name)
    whole = reply.meta["size"]
    return reply.bytes(), whole


def _read(request: _Request, url: bytes, offset: int, size: int, buffer: int, whole: Any) -> None:
    try:
        data, whole[0] = request.wait_for(
            lambda: _fetch(request.clients.client(), _name_in(url), offset, size)
        )
    except FileNotFoundError:  # or no such bucket, which a listing then reports
        raise NotFoundError("there is no such object") from None
    if len(data) != min(size, max(whole[0] - offset, 0)):
        raise FileError("the server sent another number of bytes than it was asked for")
    if len(data):
        memoryview((ctypes.c_char * len(data)).from_address(buffer)).cast("B")[:] = memoryview(data)


def part_size(size: int) -> int:
    return max(PART_BYTES, -(-size // MOST_PARTS))


def _is_created(clients: Clients, name: str, data: bytes, *, retries: bool = False) -> bool:
    """Write an object unless it exists.

    The first attempt is made alone. obstore would retry a store that has no conditional writes for
    a minute, and would not retry after a timeout.
    """
    from obstore.exceptions import AlreadyExistsError, GenericError, PreconditionError

    client = clients.client(is_upload=len(data) > _SMALL_UPLOAD, retries=retries)
    try:
        client.put(name, data, mode="create")
    except (AlreadyExistsError, PreconditionError):
        # That includes S3's 409 for writes that race, after which the object may not be there. The
        # caller looks, and tries again.
        clients.has_seen_conflict = True
        return False
    except GenericError as error:
        if errors.http_status(error) in (400, 501) and not clients.has_seen_conflict:
            cause = errors.describe(error, clients.secrets)
            raise FileError(f"{cause}; the store may lack {_CONDITIONAL_WRITES}") from None
        if retries:
            raise
        return _is_created(clients, name, data, retries=True)
    return True


def _create(clients: Clients, name: str, data: bytes) -> None:
    if not _is_created(clients, name, data):
        raise ConflictError("the object exists")
    # A store that ignores the condition would let one publisher overwrite another's step. So the
    # first write, which is a claim, is repeated: twice, since a rival may remove it in between.
    if not clients.has_seen_conflict and all(_is_created(clients, name, data) for _ in range(2)):
        raise FileError(f"the store ignores {_CONDITIONAL_WRITES}")


def _upload(request: _Request, name: str, descriptor: int, size: int, if_absent: bool) -> None:
    def read(offset: int, count: int) -> bytes:
        if request.is_abandoned:  # obstore then discards the parts that it has sent
            raise AbortedError("interrupted")
        data = os.pread(descriptor, count, offset)
        if len(data) != count:
            raise FileError("its temporary file is too short")
        return data

    def parts() -> Iterator[bytes]:
        for offset in range(0, size, part):
            yield read(offset, min(part, size - offset))

    if if_absent and request.clients.has_conditional_writes:
        _create(request.clients, name, read(0, size))
        return
    client, part = request.clients.client(is_upload=size > _SMALL_UPLOAD), part_size(size)
    if size <= part:
        # .recent is the only file that changes, and Google's caches would keep it for an hour.
        attributes = {"Cache-Control": "no-cache"} if name == ".recent" else {}
        client.put(name, read(0, size), attributes=attributes, use_multipart=False)
    else:
        client.put(name, parts(), chunk_size=part, max_concurrency=PARTS_IN_FLIGHT)


def _put(request: _Request, url: bytes, descriptor: int, size: int, if_absent: int) -> None:
    def upload() -> None:
        _upload(request, _name_in(url), duplicate, size, bool(if_absent))

    duplicate = os.dup(descriptor)  # an upload that is left behind may outlast the original
    weakref.finalize(upload, os.close, duplicate).atexit = False
    request.wait_for(upload)


def _remove(request: _Request, url: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        request.wait_for(lambda: request.clients.client().delete(_name_in(url)))


def _callback(call: Callable[..., None]) -> Callable[..., int]:
    """Turn every exception into a status, since ctypes would print it and report success."""

    def guarded(context: int, *arguments: Any) -> int:
        chain = _by_context[context]
        try:
            call(_Request(chain), *arguments)
        except KeyboardInterrupt:
            status, text = _STATUS[AbortedError], "interrupted"
        except BaseException as error:
            status = _STATUS.get(type(error), _STATUS[FileError])
            text = errors.describe(error, chain.clients.secrets)
        else:
            return 0
        message = ctypes.create_string_buffer(text.encode(errors="replace"))
        _last_errors[threading.get_ident()] = message
        return status

    return guarded


def _last_error(_context: int) -> int | None:
    message = _last_errors.get(threading.get_ident())
    return None if message is None else ctypes.addressof(message)


_READING = {
    "read": _native.STORE_READ(_callback(_read)),
    "last_error": _native.LAST_ERROR(_last_error),
}
_EVERYTHING = _READING | {
    "list": _native.STORE_LIST(_callback(_list)),
    "put": _native.STORE_PUT(_callback(_put)),
    "remove": _native.STORE_REMOVE(_callback(_remove)),
}


def _chain_at(address: urls.Address) -> _Chain:
    """Two URLs that differ only in their secrets may be two chains, so each gets its own name."""
    if address not in _chains:
        name, number = address.public, 1
        while _names_taken.setdefault(name, address) != address:
            number += 1
            name = f"{address.public}#{number}"
        _chains.setdefault(address, _Chain(address, name))
    return _chains[address]


def _check_settings(chain: _Chain) -> None:
    clients = chain.clients = chain.clients.renewed()
    try:
        clients.client()
    except Exception as error:
        cause = errors.describe(error, clients.secrets)
    else:
        return
    # Raised here, it has no link to obstore's exception.
    raise ArgumentError(f"cannot use {chain.name}: {cause}")


def register(
    url: str, library: Any = _native.core, is_stopped: Callable[[], object] | None = None
) -> str:
    """Have a copy of the C library serve a chain's URL. Return what that library is to call it.

    That is the URL without its secrets, or a directory. Requests give up when a signal handler
    raises, or else once `is_stopped` returns true.
    """
    if (directory := urls.directory_of(url)) is not None:
        return directory
    chain = _chain_at(urls.parse(url))
    _by_context[id(chain)] = chain
    chain.is_stopped = is_stopped
    _check_settings(chain)
    callbacks = _READING if chain.address.is_web else _EVERYTHING
    calls = _native.Store(
        size=ctypes.sizeof(_native.Store),
        context=id(chain),
        **{name: ctypes.cast(each, ctypes.c_void_p) for name, each in callbacks.items()},
    )
    library.pulse_store_register(chain.name.encode(), ctypes.byref(calls))
    return chain.name
