"""How the plug-in starts, and what it refuses then, with stand-ins for vLLM's modules."""

import argparse
import importlib
import os
import sys
import types
from types import SimpleNamespace
from unittest import mock

import pulseloco.vllm as plugin
import pytest
import torch
from pulseloco import ArgumentError

HIDDEN = "hunter2hunter2"


@pytest.fixture
def old_vllm(no_cloud):
    """A release without weight transfer. This returns a function that adds a module to it."""

    def add(name, **members):
        parts = f"vllm.{name}".split(".")
        for end in range(1, len(parts) + 1):
            path = ".".join(parts[:end])
            sys.modules.setdefault(path, types.ModuleType(path))
        vars(sys.modules[path]).update(members)

    class EngineArgs:
        add_cli_args = staticmethod(lambda parser: parser)

    with mock.patch.dict(sys.modules), mock.patch.dict(os.environ), mock.patch.dict(vars(plugin)):
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]
        add("engine.arg_utils", EngineArgs=EngineArgs)
        plugin._install.cache_clear()
        yield add
    plugin._install.cache_clear()


@pytest.fixture
def cores(old_vllm):
    """A release that the plug-in supports. This returns its module of engine cores."""

    class EngineCore:
        def _initialize_kv_caches(self, config):
            return "started"

    class EngineCoreProc(EngineCore):
        def run_busy_loop(self):
            pass

    old_vllm("v1.engine.core", EngineCore=EngineCore, EngineCoreProc=EngineCoreProc)
    old_vllm("distributed.weight_transfer", WeightTransferEngineFactory=mock.Mock())
    old_vllm("config", WeightTransferConfig=SimpleNamespace)
    old_vllm("platforms", current_platform=SimpleNamespace(is_cpu=lambda: False))
    old_vllm("utils.watch_dog", get_watch_dog=None)
    return sys.modules["vllm.v1.engine.core"]


def parse(*arguments):
    plugin._register()
    engine_args = sys.modules["vllm.engine.arg_utils"].EngineArgs
    return engine_args.add_cli_args(argparse.ArgumentParser()).parse_args(arguments)


def config(**changes):
    usual = {
        "weight_transfer_config": SimpleNamespace(backend="pulseloco"),
        "model_config": SimpleNamespace(enable_sleep_mode=False),
        "parallel_config": SimpleNamespace(data_parallel_size=1, enable_eplb=False),
        "kv_transfer_config": None,
        "ec_transfer_config": None,
    }
    return SimpleNamespace(**usual | changes)


def test_an_old_vllm_fails_only_if_it_is_given_a_chain(old_vllm):
    assert vars(parse()) == {}
    os.environ["PULSELOCO_CHAIN"] = "/run"
    with pytest.raises(ArgumentError, match="needs vLLM 0.36"):
        plugin._register()


def test_an_old_vllm_does_not_quote_the_flag(old_vllm, capsys):
    with pytest.raises(ArgumentError, match="needs vLLM 0.36") as caught:
        parse("--pulseloco-chain", f"http://user:{HIDDEN}@127.0.0.1/run")
    assert HIDDEN not in f"{caught.value} {capsys.readouterr()}"


@pytest.mark.parametrize("chain", ["s3://bucket/run", "run"])
def test_a_ray_actor_gets_the_chain_and_the_keys_that_it_needs(cores, chain):
    keys = {"AWS_SECRET_ACCESS_KEY": HIDDEN, "PULSELOCO_STORE_TIMEOUT": "5"}
    os.environ.update(keys, USERS_OWN="1", VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY="USERS_")
    assert parse("--pulseloco-chain", chain).weight_transfer_config.backend == "pulseloco"
    prefixes = tuple(os.environ["VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"].split(","))
    copied = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    if chain == "run":
        assert copied == {"USERS_OWN": "1", "PULSELOCO_CHAIN": os.path.abspath(chain)}
    else:
        assert copied.items() >= (keys | {"USERS_OWN": "1", "PULSELOCO_CHAIN": chain}).items()


def test_an_engine_that_would_never_take_a_step_does_not_start(cores, tmp_path):
    parse("--pulseloco-chain", str(tmp_path))
    assert cores.EngineCoreProc()._initialize_kv_caches(config()) == "started"
    with pytest.raises(ArgumentError, match="caller's own process"):
        cores.EngineCore()._initialize_kv_caches(config())
    os.environ["PULSELOCO_CHAIN"] = f" http://user:{HIDDEN}@127.0.0.1/run"
    with pytest.raises(ArgumentError, match="URL must start") as caught:
        cores.EngineCoreProc()._initialize_kv_caches(config())
    assert HIDDEN not in str(caught.value)
    os.environ["PULSELOCO_CHAIN"] = ""
    assert cores.EngineCore()._initialize_kv_caches(config()) == "started"


@pytest.fixture
def make_engine(cores, old_vllm):
    class Base:
        def __init__(self, *_):
            pass

    old_vllm("config", set_current_vllm_config=None)
    old_vllm("distributed", parallel_state=None)
    old_vllm("distributed.weight_transfer", base=SimpleNamespace(WeightTransferEngine=Base))
    sys.modules.pop("pulseloco.vllm._engine", None)
    model = torch.nn.Linear(2, 2)
    model._ckpt_param_names = {"weight", "bias"}
    engine = importlib.import_module("pulseloco.vllm._engine").ChainEngine
    return lambda **changes: engine(None, config(**changes), torch.device("cpu"), model)


@pytest.mark.parametrize("kind", ["kv", "ec"])
def test_a_cache_connector_is_refused(make_engine, kind):
    def with_connector(name):
        transfer = SimpleNamespace(**{f"{kind}_connector": name})
        return make_engine(**{f"{kind}_transfer_config": transfer})

    with_connector(None)
    with pytest.raises(ArgumentError, match="connector Shared, which could serve"):
        with_connector("Shared")


def test_a_chain_that_is_named_after_the_plug_in_has_loaded_is_refused(make_engine):
    plugin._register()
    os.environ["PULSELOCO_CHAIN"] = "/run"
    with pytest.raises(ArgumentError, match="before vLLM is imported"):
        make_engine()
    plugin._register()
    make_engine()
