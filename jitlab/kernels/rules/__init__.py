"""How each ATen op becomes loops. An op with no rule and no decomposition runs in ATen."""

from jitlab.kernels.rules import (
    attention,
    convolutions,
    movement,
    pointwise,
    products,
    reductions,
    windows,
)
from jitlab.kernels.rules.builder import RULES, Builder

__all__ = [
    "DECOMPOSED",
    "RULES",
    "Builder",
    "attention",
    "convolutions",
    "movement",
    "pointwise",
    "products",
    "reductions",
    "windows",
]

_ACTIVATIONS = """
    celu elu elu_backward gelu gelu_backward glu glu_backward hardshrink hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu
    leaky_relu_backward log_sigmoid_backward log_sigmoid_forward logit logit_backward mish
    mish_backward native_dropout_backward _prelu_kernel _prelu_kernel_backward sigmoid_backward
    silu silu_backward softplus softplus_backward softshrink tanh_backward threshold
    threshold_backward
"""
_ARITHMETIC = """
    addcdiv addcmul addr deg2rad frac heaviside isneginf isposinf lerp logaddexp logaddexp2
    masked_fill nan_to_num rad2deg sinc special_entr special_xlog1py tril triu xlogy
"""
_NORMS = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _safe_softmax _softmax _softmax_backward_data
    _weight_norm_interface batch_norm_backward native_batch_norm native_batch_norm_backward
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward
"""
_LOSSES = """
    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward mse_loss mse_loss_backward nll_loss2d_backward nll_loss2d_forward
    nll_loss_backward nll_loss_forward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
"""
"""`binary_cross_entropy` is left to ATen, since its decomposition drops the test of its range."""
_STATISTICS = """
    _euclidean_dist all aminmax count_nonzero dist linalg_vector_norm logsumexp nansum norm
"""
_MOVEMENT = "select_backward slice_backward stack"
_RESPELT = "_unsafe_view clamp_max clamp_min detach transpose"
"""Ops that the partitioner knows to be free to recompute only under their other names."""

DECOMPOSED = frozenset(
    " ".join([_ACTIVATIONS, _ARITHMETIC, _NORMS, _LOSSES, _STATISTICS, _MOVEMENT, _RESPELT]).split()
)
"""Ops that torch's own decompositions turn into ones with rules. Others are left whole, since one
ATen call beats a decomposition that does not fuse."""
