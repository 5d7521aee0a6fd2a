"""Chains and runs in buckets and on web servers."""

from pulseloco._storage.clients import SETTING_PREFIXES
from pulseloco._storage.stores import handler_depth, register
from pulseloco._storage.urls import is_url

__all__ = ["SETTING_PREFIXES", "handler_depth", "is_url", "register"]
