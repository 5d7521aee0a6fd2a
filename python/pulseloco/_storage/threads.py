"""Threads for calls that nothing can interrupt, so that a caller can leave such a call behind."""

import queue
import threading
from collections.abc import Callable
from typing import Any

# What a call returned, and what it raised.
Outcome = tuple[Any, BaseException | None]
Outcomes = queue.SimpleQueue[Outcome]
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], Outcomes]]

# Threads are kept, since starting one takes several turns of the GIL from a program that trains.
_idle: list[_Inbox] = []


def _outcome(call: Callable[[], Any]) -> Outcome:
    try:
        return call(), None
    except BaseException as error:
        return None, error


def _serve(inbox: _Inbox) -> None:
    while True:
        call, outcomes = inbox.get()
        outcome = _outcome(call)
        del call
        _idle.append(inbox)
        outcomes.put(outcome)
        del outcome, outcomes


def start(call: Callable[[], Any], outcomes: Outcomes) -> None:
    """Make the call on another thread, which adds its outcome to the queue."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        try:
            threading.Thread(None, _serve, "pulseloco-request", [inbox], daemon=True).start()
        except RuntimeError:  # some versions of Python start no thread once the program is ending
            outcomes.put(_outcome(call))
            return
    inbox.put((call, outcomes))
