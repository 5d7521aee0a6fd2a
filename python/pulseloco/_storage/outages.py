"""Notices that a request's connection is dead although the store answers.

After a link has lost its packets for a while, a connection may stay silent until its timeout, which
for an upload is minutes. Silence alone proves nothing on a slow link, so small probes are sent too.
"""

import math
import threading
import time

from pulseloco._storage import errors, threads
from pulseloco._storage.clients import Clients


class Prober:
    """One store's probes. They go out one at a time, and only while some request is slow."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._sent = -math.inf  # when the latest probe was sent
        self._answered = -math.inf  # when the latest that got a reply was sent
        self._lost = -math.inf  # when one last failed

    def _probe(self, clients: Clients) -> None:
        self._sent = sent = time.monotonic()
        try:
            try:
                clients.probing_client().head("run.json")
            except Exception as error:
                if not errors.http_status(error):  # any reply will do
                    self._lost = time.monotonic()
                    clients.reconnect(self._lost)
                    return
            self._answered = sent
        finally:
            self._turn.release()

    def is_overtaken(self, clients: Clients, began: float, *, is_brief: bool) -> bool:
        """Poll whether a request should be sent again. A brief one needs only a round trip."""
        if self._answered > began and (is_brief or began < self._lost < self._answered):
            return True
        is_due = time.monotonic() >= max(began, self._sent) + clients.seconds_between_probes
        if is_due and self._turn.acquire(blocking=False):
            threads.start(lambda: self._probe(clients), threads.Outcomes())
        return False
