"""The matmul template: one or two matrix products with any pointwise epilogue, which may end in reductions."""
