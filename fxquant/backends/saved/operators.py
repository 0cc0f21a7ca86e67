"""The operators that a saved graph may call.

ATen's are its public, functional operators on dense tensors, and the few private ones that tracing leaves. The
rest read files, write to their arguments, belong to one device, or trust their callers to have checked sizes.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable

import torch

from fxquant.compat import torch_api

Function = Callable[..., object]

_ATEN = """
__and__ __lshift__ __or__ __rshift__ __xor__ _adaptive_avg_pool2d _adaptive_avg_pool3d _assert_scalar
_assert_tensor_metadata _convolution _fft_c2c _fft_c2r _fft_r2c _grouped_mm _int_mm _local_scalar_dense
_log_softmax _native_batch_norm_legit_no_training _native_multi_head_attention _prelu_kernel _safe_softmax
_scaled_dot_product_attention_math _softmax _to_copy _transformer_encoder_layer_fwd _unique2 _unsafe_index
_unsafe_view _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm abs absolute acos acosh adaptive_avg_pool1d
adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d add addbmm
addcdiv addcmul addmm addmv addr adjoint affine_grid_generator alias alias_copy all allclose alpha_dropout
amax amin aminmax angle any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort
argwhere as_strided asin asinh atan atan2 atanh atleast_1d atleast_2d atleast_3d avg_pool1d avg_pool2d
avg_pool3d baddbmm bartlett_window batch_norm bernoulli bilinear binary_cross_entropy
binary_cross_entropy_with_logits bincount bitwise_and bitwise_left_shift bitwise_not bitwise_or
bitwise_right_shift bitwise_xor blackman_window block_diag bmm broadcast_tensors broadcast_to bucketize
cartesian_prod cat cdist ceil celu chain_matmul channel_shuffle cholesky_inverse cholesky_solve chunk
clamp clamp_max clamp_min clip clone col2im column_stack complex concat concatenate conj conj_physical
constant_pad_nd contiguous conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
copy copysign corrcoef cos cosh cosine_embedding_loss cosine_similarity count_nonzero cov cross
cross_entropy_loss cummax cummin cumprod cumsum cumulative_trapezoid deg2rad det detach detach_copy diag
diag_embed diagflat diagonal diagonal_copy diagonal_scatter diff digamma dist div divide dot dropout dsplit
dstack einsum elu embedding embedding_bag empty empty_like eq equal erf erfc erfinv exp exp2 expand expand_as
expand_copy expm1 exponential eye fake_quantize_per_channel_affine fake_quantize_per_tensor_affine
feature_alpha_dropout feature_dropout fft_fft fft_fft2 fft_fftfreq fft_fftn fft_fftshift fft_hfft fft_hfft2
fft_hfftn fft_ifft fft_ifft2 fft_ifftn fft_ifftshift fft_ihfft fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2
fft_irfftn fft_rfft fft_rfft2 fft_rfftfreq fft_rfftn fill fix flatten flip fliplr flipud float_power floor
floor_divide fmax fmin fmod frac frexp frobenius_norm full full_like gather gcd ge gelu ger glu gradient
greater greater_equal grid_sampler grid_sampler_2d grid_sampler_3d group_norm gru gru_cell gt hamming_window
hann_window hardshrink hardsigmoid hardswish hardtanh heaviside hinge_embedding_loss histc histogram hsplit
hstack huber_loss hypot i0 igamma igammac im2col imag index index_add index_copy index_fill index_put
index_reduce index_select inner instance_norm inverse isclose isfinite isin isinf isnan isneginf isposinf
isreal istft item kaiser_window kl_div kron kthvalue l1_loss layer_norm lcm ldexp le leaky_relu lerp less
less_equal lgamma lift_fresh_copy linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cross linalg_det
linalg_diagonal linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv linalg_inv_ex linalg_matmul
linalg_matrix_exp linalg_matrix_norm linalg_matrix_power linalg_matrix_rank linalg_multi_dot linalg_norm
linalg_pinv linalg_qr linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd
linalg_svdvals linalg_tensorinv linalg_tensorsolve linalg_vander linalg_vecdot linalg_vector_norm linear
linspace log log10 log1p log2 log_sigmoid log_softmax logaddexp logaddexp2 logcumsumexp logdet logical_and
logical_not logical_or logical_xor logit logspace logsumexp lstm lstm_cell lt mH mT margin_ranking_loss
masked_fill masked_scatter masked_select matmul matrix_H matrix_exp matrix_power max max_pool1d
max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d
max_unpool3d maximum mean median meshgrid min minimum mish mm mode moveaxis movedim mse_loss msort mul
multinomial multiply mv mvlgamma nan_to_num nanmean nanmedian nanquantile nansum narrow narrow_copy
native_dropout native_group_norm native_layer_norm ne neg negative new_empty new_full new_ones new_zeros
nextafter nll_loss nll_loss_nd nonzero norm normal normal_functional not_equal nuclear_norm numel numpy_T
one_hot ones ones_like outer pad pad_sequence pairwise_distance pdist permute permute_copy pinverse
pixel_shuffle pixel_unshuffle poisson poisson_nll_loss polar polygamma positive pow prelu prod quantile
rad2deg rand rand_like randint randint_like randn randn_like randperm ravel real reciprocal reflection_pad1d
reflection_pad2d reflection_pad3d relu relu6 remainder renorm repeat repeat_interleave replication_pad1d
replication_pad2d replication_pad3d reshape reshape_as resolve_conj resolve_neg rms_norm rnn_relu
rnn_relu_cell rnn_tanh rnn_tanh_cell roll rot90 round row_stack rrelu rsqrt rsub scalar_tensor
scaled_dot_product_attention scatter scatter_add scatter_reduce searchsorted select select_copy select_scatter
selu sgn sigmoid sign signbit silu sin sinc sinh slice slice_copy slice_scatter slogdet smooth_l1_loss softmax
softplus softshrink sort special_digamma special_entr special_erf special_erfc special_erfcx special_erfinv
special_exp2 special_expit special_expm1 special_gammaln special_i0 special_i0e special_i1 special_i1e
special_log1p special_log_ndtr special_log_softmax special_logit special_logsumexp special_ndtr special_round
special_sinc special_softmax special_xlog1py special_xlogy split split_copy split_with_sizes
split_with_sizes_copy sqrt square squeeze squeeze_copy stack std std_mean stft sub subtract sum sum_to_size
svd swapaxes swapdims sym_constrain_range sym_constrain_range_for_size sym_numel sym_size sym_storage_offset
sym_stride t t_copy take take_along_dim tan tanh tensor_split tensordot threshold tile to topk trace transpose
transpose_copy trapezoid trapz triangular_solve tril tril_indices triu triu_indices true_divide trunc type_as
unbind unbind_copy unflatten unfold unfold_copy uniform unique_consecutive unique_dim unsqueeze unsqueeze_copy
upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
upsample_nearest3d upsample_trilinear3d vander var var_mean vdot view view_as view_as_complex
view_as_complex_copy view_as_real view_as_real_copy view_copy vsplit vstack where xlogy zero zeros zeros_like
"""
ATEN = frozenset(_ATEN.split())
_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift"
_SYMBOLIC = "sym_int sym_float sym_max sym_min sym_not sym_ite sym_sqrt sym_sum"
COND = torch.ops.higher_order.cond
# Python's functions, which compute sizes.
FUNCTIONS: dict[str, Function] = {
    **{f"operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "torch._sym_sqrt": torch_api.sym_sqrt,
    "cond": COND,
}
_NAMES: dict[object, str] = {function: name for name, function in FUNCTIONS.items()}


def find(name: str) -> Function | None:
    """The operator of this name, or None if it is not allowed."""
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    parts = re.fullmatch(r"(aten|fxquant)\.(\w+)\.(\w+)", name, re.ASCII)
    if parts is None or (parts[1] == "aten" and parts[2] not in ATEN):
        return None
    target = getattr(getattr(getattr(torch.ops, parts[1]), parts[2], None), parts[3], None)
    if not torch_api.is_overload(target) or torch_api.schema_of(target).is_mutable:
        return None
    return target if torch_api.has_kernel(target) else None


def name_of(target: object) -> str | None:
    """The name that `find` knows this operator by, or None."""
    name = _NAMES.get(target) or str(target)
    return name if find(name) is target else None
