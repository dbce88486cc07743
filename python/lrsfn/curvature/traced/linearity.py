"""Which of torch's operations are linear, and in which arguments.

A whole product is linear, but its steps need not be: the derivative of `matrix_exp` exponentiates
a matrix that holds the direction in one corner. So only operations listed here are recorded.
"""

_IN_FIRST = """
    _unsafe_masked_index cat channel_shuffle cholesky_solve col2im constant_pad_nd copy cumsum
    diag_embed fill flip gather im2col index index_select masked_fill masked_select
    nll_loss2d_forward nll_loss_forward pixel_shuffle pixel_unshuffle repeat roll rot90
    special_xlog1py stack take trace triangular_solve tril triu xlogy zero
"""
# Backward formulas are linear in the gradient, and resampling in the image.
_FAMILIES = "_backward", "avg_pool", "upsample_", "reflection_pad", "replication_pad"

# Each alternative is a set of arguments in which the operation is jointly linear.
_ALTERNATIVES: dict[str, list[set[int]]] = {
    "_thnn_fused_lstm_cell_backward_impl": [{0, 1}],
    "_trilinear": [{0}, {1}, {2}],
    "_unsafe_masked_index_put_accumulate": [{0, 3}],
    "addcmul": [{0, 1}, {0, 2}],
    "grid_sampler_2d": [{0}],
    "grid_sampler_3d": [{0}],
    "linalg_lu_solve": [{2}],
    "linalg_solve_triangular": [{1}],
    "ormqr": [{2}],
    "where": [{1, 2}],
    **dict.fromkeys(["bmm", "dot", "linalg_cross", "mv"], [{0}, {1}]),
    **dict.fromkeys(["cudnn_batch_norm_backward", "miopen_batch_norm_backward"], [{1}]),
    **dict.fromkeys(["diagonal_scatter", "select_scatter", "slice_scatter"], [{0, 1}]),
    **dict.fromkeys(["index_add", "index_copy", "index_fill", "scatter", "scatter_add"], [{0, 3}]),
    **dict.fromkeys(["index_put", "masked_scatter", "put"], [{0, 2}]),
    **dict.fromkeys(_IN_FIRST.split(), [{0}]),
}


def is_linear(name: str, positions: set[int]) -> bool:
    default = [{0}] if any(family in name for family in _FAMILIES) else []
    return any(positions <= allowed for allowed in _ALTERNATIVES.get(name, default))
