"""The vLLM plug-in: `vllm serve MODEL --pulseloco-chain CHAIN`. It has no public names.

vLLM imports this file in every one of its processes, so it imports neither PyTorch nor vLLM.
"""

import argparse
import contextlib
import functools
import os
import sys
from typing import Any

from pulseloco._native.errors import ArgumentError
from pulseloco._storage import SETTING_PREFIXES, is_url
from pulseloco.vllm._names import BACKEND, VARIABLE

__all__: list[str] = []

_COPIED_TO_RAY = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def _register() -> None:
    """The `vllm.general_plugins` entry point.

    Every release of vLLM calls it, so it must not fail unless a chain is asked for.
    """
    with contextlib.suppress(ImportError):  # vLLM has weight transfer from 0.16
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(BACKEND, f"{__name__}._engine", "ChainEngine")
    if arguments := sys.modules.get("vllm.engine.arg_utils"):
        _add_flag(arguments.EngineArgs)
    if VARIABLE in os.environ:
        _activate()


def _add_flag(engine_args: Any) -> None:
    add_cli_args = engine_args.add_cli_args

    @functools.wraps(add_cli_args)
    def with_flag(parser: argparse.ArgumentParser) -> Any:
        parser.add_argument_group("pulseloco").add_argument(
            "--pulseloco-chain",
            action=_Follow,
            default=argparse.SUPPRESS,
            metavar="CHAIN",
            help="Keep the weights at the latest step of this PULSESync chain: a directory or URL.",
        )
        return add_cli_args(parser)

    engine_args.add_cli_args = staticmethod(with_flag)


class _Follow(argparse.Action):
    """Passes the chain on in the environment: vLLM logs its arguments, and a URL may be secret."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        chosen = getattr(namespace, "weight_transfer_config", None)
        if chosen is not None and chosen.backend != BACKEND:
            raise argparse.ArgumentError(self, f"cannot be used with the backend {chosen.backend}")
        if not values:
            raise argparse.ArgumentError(self, "is empty")
        os.environ[VARIABLE] = values
        _activate()  # a forked process does not load plug-ins again
        from vllm.config import WeightTransferConfig

        namespace.weight_transfer_config = WeightTransferConfig(backend=BACKEND)


def _activate() -> None:
    try:
        _install()
    except ImportError as error:
        raise ArgumentError(f"pulseloco's plug-in needs vLLM 0.36 ({error})") from error
    # An engine that is a Ray actor gets only the variables that vLLM is told to copy, and may run
    # in another folder. An empty chain is named later, and may be a URL.
    chain, prefixes = os.environ[VARIABLE], [VARIABLE]
    if chain and not is_url(chain):
        os.environ[VARIABLE] = os.path.abspath(os.path.expanduser(chain))
    else:
        prefixes += SETTING_PREFIXES
    copied = {*os.environ.get(_COPIED_TO_RAY, "").split(","), *prefixes} - {""}
    os.environ[_COPIED_TO_RAY] = ",".join(sorted(copied))


@functools.cache
def _install() -> None:
    from pulseloco.vllm import _driver, _layers

    _driver.install()
    _layers.keep_cpu_weights_unpacked()
