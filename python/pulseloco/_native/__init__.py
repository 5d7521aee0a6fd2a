"""The C libraries, and what each call into them needs: errors, buffers and signals."""

from pulseloco._native.bindings import *  # noqa: F403
