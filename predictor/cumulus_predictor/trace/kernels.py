"""Makes the meta device choose the kernels that CUDA would. It changes the whole process, for good."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_AUTOCAST = torch._C.DispatchKey.AutocastCPU
_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(_AUTOCAST)

# CUDA's autocast lists, from ATen/autocast_mode.h. The CPU's differ, and it leaves meta tensors alone anyway.
_IN_16_BITS = """_convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution prelu addmm addmv addr matmul einsum mm mv linear addbmm baddbmm bmm linalg_multi_dot lstm_cell gru_cell
    lstm.input gru.input scaled_dot_product_attention"""
_IN_FP32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm cosine_similarity nll_loss
    nll_loss2d kl_div l1_loss smooth_l1_loss huber_loss mse_loss binary_cross_entropy_with_logits cdist logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d upsample_nearest2d.vec"""
_TO_FP32_UNLESS_TOLD = "softmax.int log_softmax.int cumprod cumsum prod sum sum.dim_IntList linalg_vector_norm"

settings = {"groups_keys": True, "may_use_flash": True}
"""What differs between the jobs that one process traces."""
_libraries: list[torch.library.Library] = []
_cast_weights: dict[torch.Tensor, torch.Tensor] = {}


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)  # Its kernels last only as long as it does.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        library.impl("dropout", _dropout, "AutogradMeta")
        library.impl("rms_norm", _rms_norm, "AutogradMeta")
        library.impl("softmax.int", _softmax, "AutogradMeta")
        # CUDA has no rule for this one, so its log-softmax stays in 16 bits and only `nll_loss` is widened.
        library.impl("cross_entropy_loss", torch.library.fallthrough_kernel, "AutocastCPU")
        library.impl("_fused_sgd_", lambda *_, **__: None, "Meta")
        library.impl("_grouped_mm", _grouped_product, "AutogradMeta")
        for names, policy in ((_IN_16_BITS, _lower), (_IN_FP32, _raise), (_TO_FP32_UNLESS_TOLD, _ask_for_fp32)):
            for name in names.split():
                packet, _, overload = name.partition(".")
                operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, functools.partial(_under_autocast, operation, policy), "AutocastCPU")
    torch._C._dispatch_tls_set_dispatch_key_included(_AUTOCAST, True)
    _redirect_python_functions()


def _redirect_python_functions() -> None:
    """Autocast on meta or CUDA becomes the CPU's switch, `.cuda()` stays on meta, and fused optimizers accept it."""

    def on_cpu(function: Callable[..., Any], position: int) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            options.pop("device_type", None)
            return function(*args[:position], "cpu", *args[position + 1 :], **options)

        return call

    def make_tensor(data: Any, **options: Any) -> torch.Tensor:
        """By way of the CPU, so that the recorder sees the values."""
        if str(options.get("device")) != "meta":
            return original_tensor(data, **options)
        data = tree_map_only(torch.Tensor, torch.Tensor.cpu, data)
        return original_tensor(data, **{**options, "device": "cpu"}).to("meta")

    original_tensor = torch.tensor
    replacements: list[tuple[object, str, object]] = [
        (torch.autocast, "__init__", on_cpu(torch.autocast.__init__, 1)),
        (torch, "is_autocast_enabled", on_cpu(torch.is_autocast_enabled, 0)),
        (torch, "get_autocast_dtype", on_cpu(torch.get_autocast_dtype, 0)),
        (torch, "clear_autocast_cache", _cast_weights.clear),
        (torch, "tensor", make_tensor),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor.to("meta")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    torch.optim.Optimizer.step.__globals__["_get_fused_kernels_supported_devices"] = lambda: ["meta"]


def _under_autocast(operation: Any, policy: Callable[..., Any], *args: Any, **options: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
        return policy(operation, args, options)


def _lower(operation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        dtype = torch.get_autocast_dtype("cpu")
        if tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf and tensor._base is None:
            if tensor not in _cast_weights:
                _cast_weights[tensor] = tensor.to(dtype)
            return _cast_weights[tensor]
        return tensor.to(dtype)

    # Compiled C++ evaluates arguments from the last, which decides when each cast's backward step runs.
    return operation(*tree_map_only(torch.Tensor, cast, args[::-1])[::-1], **options)


def _is_16_bit(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and tensor.dtype in (torch.float16, torch.bfloat16)


def _raise(operation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return operation(*tree_map_only(torch.Tensor, lambda x: x.float() if _is_16_bit(x) else x, args), **options)


def _ask_for_fp32(operation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    told = options.get("dtype") or any(isinstance(value, torch.dtype) for value in args)
    return operation(*args, **(options if told or not _is_16_bit(args[0]) else {**options, "dtype": torch.float32}))


def _softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    if x.dtype == torch.float16 and dtype == torch.float32:
        return torch._softmax(x, dim, True)
    return torch._softmax(x.to(dtype or x.dtype), dim, False)


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return torch.native_dropout(x, p, True)[0] if train and p > 0 else x


def _grouped_product(rows: torch.Tensor, weights: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """Each row meets one expert's weights. The meta kernel takes only bf16, where CUDA's takes any float."""
    return _GroupedProduct.apply(rows, weights)  # type: ignore[no-untyped-call,no-any-return]


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        context.shape = rows.shape
        context.save_for_backward(rows if weights.requires_grad else None, weights)
        return rows.new_empty(len(rows), weights.shape[-1])

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _rows, weights = context.saved_tensors
        for_rows, for_weights = context.needs_input_grad
        return (
            gradient.new_empty(context.shape) if for_rows else None,
            torch.empty_like(weights) if for_weights else None,
        )


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        output = x.new_empty(x.shape)
        context.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(context: Any, _gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in pairs)


def _rms_norm(x: torch.Tensor, _shape: Any, weight: torch.Tensor | None = None, _eps: Any = None) -> Any:
    return _RmsNorm.apply(x, weight)  # type: ignore[no-untyped-call]


class _FusedAttention(torch.autograd.Function):
    """The tensors of the flash and memory-efficient kernels. Only the first may not lay heads out within tokens."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: torch.Tensor | None) -> Any:
        is_flash = settings["may_use_flash"] and mask is None and query.element_size() == 2
        is_by_head = is_flash and query.is_contiguous() and query.shape[-1] == value.shape[-1]
        output = torch.empty_like(query) if is_by_head else _by_token(query, value.shape[-1])
        context.save_for_backward(
            query, key, value, mask, output, query.new_empty(query.shape[:-1], dtype=torch.float32)
        )
        return output

    @staticmethod
    def backward(context: Any, _gradient: torch.Tensor) -> tuple[Any, ...]:
        query, key, value, mask, _, log_sum_exp = context.saved_tensors
        gradients = [_by_token(tensor, tensor.shape[-1]) for tensor in (query, key, value)]
        scores = query.new_empty(*query.shape[:-1], key.shape[-2]) if context.needs_input_grad[3] else None
        scratch = [torch.empty_like(log_sum_exp), query.new_empty(query.shape, dtype=torch.float32)]
        if key.shape[1] != query.shape[1]:
            scratch += [key.new_empty(*query.shape[:2], *key.shape[2:]) for _ in range(2)]
        del scratch
        return *gradients, None if scores is None else scores.sum_to_size(mask.shape)


def _by_token(like: torch.Tensor, width: int) -> torch.Tensor:
    batch, heads, tokens, _ = like.shape
    strides = tokens * heads * width, width, heads * width, 1
    return like.new_empty_strided((batch, heads, tokens, width), strides)


def _unfused_attention(query: Any, key: Any, value: Any) -> Any:
    scores = (query.float() * 0.5) @ (key.float() * 0.5).mT
    return torch.softmax(scores, -1).matmul(value.float()).to(query.dtype)


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **options: Any) -> Any:
    takes_groups = options.get("enable_gqa") and settings["groups_keys"]
    if query.ndim != 4:  # Only the unfused kernel takes other ranks.
        return _unfused_attention(query, key, value)
    if key.shape[1] != query.shape[1] and takes_groups and query.element_size() > 2:
        # Only the flash kernel takes grouped keys, and it takes only 16 bits.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return _unfused_attention(query, key, value)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    if key.shape[1] != query.shape[1] and (attn_mask is not None or not takes_groups):
        groups = query.shape[1] // key.shape[1]
        key, value = (x.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (key, value))
    return _FusedAttention.apply(query, key, value, attn_mask)  # type: ignore[no-untyped-call]
