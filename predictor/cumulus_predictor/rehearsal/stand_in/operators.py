"""Calling PyTorch's own kernel for an operator, from a kernel of ours that stands in front of it."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

_FOR_ANY_DEVICE = (
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)
_NUMBERS = (bool, int, float, complex)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Operator:
    """There are over a thousand, and a script uses few, so each reads its schema only when it is first called."""

    def __init__(self, name: str, overload: Any) -> None:
        self.name, self._overload = name, overload
        self._kernels: dict[DispatchKey, Callable[..., Any]] = {}

    @cached_property
    def written(self) -> dict[int, str]:
        """The positions and names of the arguments that it changes."""
        arguments = enumerate(self._overload._schema.arguments)
        return {index: item.name for index, item in arguments if item.alias_info and item.alias_info.is_write}

    @cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self._overload.tags

    @cached_property
    def _takes_no_number(self) -> list[int]:
        """A number that stood for a tensor, as in `x % 2`, reaches Python as a number. Few operators take it so."""
        schema = self._overload._schema
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return []
        return [
            index for index, item in enumerate(schema.arguments) if str(item.type) == "Tensor" and not item.kwarg_only
        ]

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for index in self._takes_no_number:
            if type(number := args[index]) in _NUMBERS:
                exact = torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device="cpu")
                others = tensors_in(args)
                tensor = exact.to(torch.result_type(others[-1], number)) if others else exact
                args = (*args[:index], tensor, *args[index + 1 :])
        return args

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in(
            args[index] if index < len(args) else kwargs.get(name) for index, name in self.written.items()
        )

    def returned(self, targets: list[Tensor]) -> Any:
        """What an operator returns that only writes those."""
        results = targets[: len(self._overload._schema.returns)]
        return results[0] if len(results) == 1 else tuple(results) or None

    def call(self, key: DispatchKey, /, *args: Any, **kwargs: Any) -> Any:
        if key not in self._kernels:
            # `_op_dk` is the one that takes numbers, and it crashes where `redispatch` says that there is no kernel.
            if registered := next(filter(self._has_kernel, (key, *_FOR_ANY_DEVICE)), None):
                self._kernels[key] = partial(self._overload._op_dk, registered)
            else:
                self._kernels[key] = partial(self._overload.redispatch, DispatchKeySet(key))
        return self._kernels[key](*args, **kwargs)

    def trace(self, keys: DispatchKeySet, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """While the compiler traces, kernels that are written in Python come first."""
        key = keys.remove(DispatchKey.BackendSelect).remove(DispatchKey.PythonDispatcher).highestPriorityTypeId()
        kernel = self._overload._dispatch_cache.get(key) or self._overload._get_dispatch(key)
        return kernel(*args, **kwargs) if callable(kernel) else self.call(key, *args, **kwargs)

    def _has_kernel(self, key: DispatchKey) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(self._overload.name(), key)
