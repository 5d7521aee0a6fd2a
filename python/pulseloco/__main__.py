"""The `pulseloco` command. It is the C command of cli/, run in this process."""

import ctypes
import json
import os
import signal
import sys

from pulseloco import _native, _storage
from pulseloco._native.errors import PulseError


class _Command:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._urls: dict[bytes, str] = {}  # by the name that C has for each
        self._failure = ctypes.create_string_buffer(0)  # C reads it after the call

    def run(self, arguments: list[str]) -> int:
        words = [b"pulseloco", *map(self._without_secrets, arguments)]
        argv = (ctypes.c_char_p * (len(words) + 1))(*words, None)
        services = _native.SERVE_RUN(self._serve_run), _native.PLOT(self._plot)
        status: int = self._library.pulse_python_main(len(words), argv, *services)
        return status

    def _register(self, url: str, *, is_run: bool = False) -> bytes:
        is_stopped = self._library.pulse_command_stop_signal
        name = os.fsencode(_storage.register(url, self._library, is_stopped, is_run=is_run))
        self._urls[name] = url
        return name

    def _without_secrets(self, word: str) -> bytes:
        """If the word is a URL, have the command's own copy of the core serve it."""
        return self._register(word) if _storage.is_url(word) else os.fsencode(word)

    def _serve_run(self, name: bytes) -> None:
        if name in self._urls:
            self._register(self._urls[name], is_run=True)

    def _plot(self, status: bytes | None, path: bytes) -> int | None:
        try:
            from pulseloco import _plot

            if status is not None:
                _plot.draw(json.loads(status), os.fsdecode(path))
        except ImportError as error:
            cause = f"--plot needs matplotlib: pip install 'pulseloco[plot]' ({error})"
        except Exception as error:  # ctypes would print it, and report success
            cause = str(error) if isinstance(error, OSError) else f"cannot draw the run: {error!r}"
        else:
            return None
        self._failure = ctypes.create_string_buffer(cause.encode(errors="replace"))
        return ctypes.addressof(self._failure)


def main() -> int:
    # Python's handler would only make a note of Ctrl-C, until the C code sets its own.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        library = _native.command()
    except PulseError as error:
        print(f"pulseloco: {error}", file=sys.stderr)
        return 1
    try:
        return _Command(library).run(sys.argv[1:])
    except PulseError as error:
        print(f"pulseloco: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
