"""Puts a kernel of ours in front of each of PyTorch's CUDA kernels.

It sits at the dispatcher's last key before the device. So unlike a dispatch mode it holds in every thread, sees what
kernels call in turn, leaves `torch.compile` on, and makes PyTorch take no other path.
"""

from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from . import values, weights
from .operators import Operator, tensors_in

_CHANGES_NO_VALUE = ("resize_", "resize_as_", "set_", "record_stream", "is_set_to", "is_pinned", "_pin_memory")

_libraries: list[torch.library.Library] = []


def install(*, computes_everything: bool) -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = {*registered("CUDA"), "aten::copy_"} - set(registered("BackendSelect"))
    for namespace, kind in (("aten", values.Kernel), ("c10d", values.Collective)):
        _libraries.append(library := torch.library.Library(namespace, "IMPL"))
        for name in (name.partition("::")[2] for name in names if name.startswith(f"{namespace}::")):
            base, _, suffix = name.partition(".")
            overload = getattr(getattr(getattr(torch.ops, namespace), base), suffix or "default")
            if not overload.is_view and base not in _CHANGES_NO_VALUE:
                kernel = kind(Operator(base, overload), computes_everything)
                library.impl(name, _in_front_of(kernel), "BackendSelect", with_keyset=True)
    if not computes_everything:
        weights.recognise()


def _in_front_of(kernel: values.Kernel) -> Any:
    operator = kernel.operator

    def dispatch(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        args = operator.with_tensors(args)
        if keys.has(DispatchKey.PythonDispatcher):
            return operator.trace(keys, args, kwargs)
        key = keys.remove(DispatchKey.BackendSelect).highestPriorityTypeId()
        if key == DispatchKey.CUDA:
            return kernel.run(args, kwargs)
        if key == DispatchKey.CPU and operator.written and not kernel.computes_everything:
            targets = operator.targets(args, kwargs)
            if weights.skips(operator.name, targets, tensors_in(args)):
                return operator.returned(targets)
        return operator.call(key, *args, **kwargs)

    return dispatch
