"""The `pulseloco` command. It is the C command of cli/, run in this process."""

import ctypes
import os
import signal
import sys

from pulseloco import _native, _storage
from pulseloco._native.errors import PulseError


def _run(library: ctypes.CDLL, arguments: list[str]) -> int:
    words = [b"pulseloco", *map(os.fsencode, arguments)]
    argv = (ctypes.c_char_p * (len(words) + 1))(*words, None)
    status: int = library.pulse_python_main(len(words), argv)
    return status


def _without_secrets(library: ctypes.CDLL, word: str) -> str:
    """If the word is a URL, have the command's own copy of the core serve it."""
    if not _storage.is_url(word):
        return word
    return _storage.register(word, library, library.pulse_command_stop_signal)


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
        arguments = [_without_secrets(library, word) for word in sys.argv[1:]]
    except PulseError as error:
        print(f"pulseloco: {error}", file=sys.stderr)
        return 2
    return _run(library, arguments)


if __name__ == "__main__":
    sys.exit(main())
