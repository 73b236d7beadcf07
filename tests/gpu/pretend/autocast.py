"""CUDA's autocast rules, which are not the CPU's, for the operators that our models use.

The lists follow "CUDA Op-Specific Behavior" in the documentation of `torch.amp`. Casts of weights
are not cached.
"""

import functools

import torch

from tests.gpu.pretend.streams import NAME

_IN_HALF = """
    addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d.input convolution einsum linear matmul mm mv prelu
    scaled_dot_product_attention
"""
_IN_FP32 = """
    binary_cross_entropy_with_logits cosine_similarity cumprod cumsum exp expm1 group_norm
    huber_loss kl_div l1_loss layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int
    logsumexp mse_loss native_layer_norm nll_loss nll_loss2d pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor prod prod.dim_int reciprocal rms_norm rsqrt smooth_l1_loss softmax.int
    softplus sum sum.dim_IntList
"""
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot"
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _is_eligible(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.device.type == NAME and value.dtype != torch.float64


def _cast(value, dtype):
    if isinstance(value, (list, tuple)):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _call(operator, rule, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch._C.DisableTorchFunction():
        has_fp32 = any(_is_eligible(each) and each.dtype == torch.float32 for each in args)
        is_fp32 = rule is _IN_FP32 or (rule is _IN_WIDEST and has_fp32)
        dtype = torch.float32 if is_fp32 else torch.get_autocast_dtype(NAME)
        return operator(*_cast(args, dtype), **kwargs)


def register(any_operator, library):
    any_operator.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for rule in (_IN_HALF, _IN_FP32, _IN_WIDEST):
        for full_name in rule.split():
            name, _, overload = full_name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(operator, functools.partial(_call, operator, rule), "AutocastPrivateUse1")
