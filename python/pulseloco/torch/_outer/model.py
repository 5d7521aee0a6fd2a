"""The model as it is now, whether the optimizer was given the module or only its parameters."""

import collections
import contextlib
import functools
import gc
import operator
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.nn import Module

from pulseloco._native.errors import ArgumentError, StateError
from pulseloco.torch._tensors import Tensors, is_dtensor, memory_of, plain_names

NamedParameters = Module | Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]


def _by_name(given: NamedParameters) -> Tensors:
    pairs = list(given.items() if isinstance(given, Mapping) else given)  # type: ignore[arg-type]
    if not all(isinstance(pair, tuple) and isinstance(pair[0], str) for pair in pairs):
        raise ArgumentError(
            "state is kept by name, so pass the model or model.named_parameters(). For groups of "
            "parameters, call add_param_group afterwards"
        )
    if len(dict(pairs)) < len(pairs):
        raise ArgumentError("two parameters have one name")
    return dict(pairs)


def _find_owners(given: Tensors) -> dict[str, tuple[Module, str]]:
    """Return the outermost module that each parameter's name leads to, and its path in that.

    A tensor has no reference to its module, so this looks through all the modules that exist.
    """
    parents: dict[int, dict[str, Module]] = collections.defaultdict(dict)  # by id, then by key
    memories = {memory_of(each): name for name, each in given.items()}
    for module in (each for each in gc.get_objects() if issubclass(type(each), Module)):
        for kind in ("_parameters", "_modules"):
            for key, member in vars(module).get(kind, {}).items():
                parents[id(member)][key] = module
        for buffer in vars(module).get("_buffers", {}).values():
            is_plain = type(buffer) is torch.Tensor or is_dtensor(buffer)
            if is_plain and (name := memories.get(memory_of(buffer))):
                raise ArgumentError(
                    f"{name} is a buffer, which outer momentum would carry past the sites' mean. "
                    "Pass the module with average_buffers=True, and not its state_dict"
                )
    owners = {}
    for name, tensor in given.items():
        child: object = tensor
        path = name.split(".")
        if path[-1] not in parents[id(tensor)]:  # the user has given it another name
            path = list(parents[id(tensor)])[:1]
        for start in reversed(range(len(path))):
            if path[start] not in parents[id(child)]:
                break
            child = parents[id(child)][path[start]]
            owners[name] = child, ".".join(path[start:])
    return owners


class Model:
    def __init__(self, given: NamedParameters) -> None:
        self._module = given if isinstance(given, Module) else None
        self._given = _by_name(given) if self._module is None else {}
        self._owners = _find_owners(self._given) if self._given else {}

    def modules(self) -> Iterator[Module]:
        roots = {id(module): module for module, _ in self._owners.values()}.values()
        for root in roots if self._module is None else [self._module]:
            yield from root.modules()

    def reshard(self) -> None:
        """Make FSDP2 drop any weights that it has gathered, which hide the shards and go stale."""
        for each in self.modules():
            if hasattr(type(each), "set_requires_gradient_sync"):
                each.reshard()  # type: ignore[operator]

    def parameters(self) -> Tensors:
        """Tied ones are listed under all their names."""
        self.reshard()
        if self._module is not None:
            named = dict(self._module.named_parameters(remove_duplicate=False))
            plain = _plain_names(tuple(named))
            return {plain[name]: each for name, each in named.items()}
        for name, (module, path) in self._owners.items():
            with contextlib.suppress(AttributeError):
                if isinstance(found := operator.attrgetter(path)(module), torch.nn.Parameter):
                    self._given[name] = found
                    continue
            # Pruning and parametrizations keep the tensor, under another name.
            if not any(each is self._given[name] for each in module.parameters()):
                raise StateError(
                    f"{name} is no longer a parameter of its module. Give the OuterOptimizer the "
                    "module, which it can follow"
                )
        return dict(self._given)

    def buffers(self) -> Tensors:
        """Those in the state_dict of a module that was given."""
        found = {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, each in (self._module.named_modules() if self._module is not None else ())
            for name, buffer in each.named_buffers(recurse=False)
            if name not in each._non_persistent_buffers_set
        }
        return {plain: found[name] for name, plain in plain_names(found).items()}


_plain_names = functools.lru_cache(4)(plain_names)
