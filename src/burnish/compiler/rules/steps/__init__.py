"""The moves of the search. A step takes a term and yields equal ones, whether or not they are cheaper."""

from collections.abc import Callable, Iterator

from burnish.compiler.rules import ops
from burnish.compiler.rules.steps import convolutions, extremes, pools, products
from burnish.compiler.rules.terms import Term

Step = Callable[[Term], Iterator[Term]]

STEPS: dict[type[ops.Op], tuple[Step, ...]] = {
    ops.Pool: (
        pools.pool_through_view,
        pools.merge_pools,
        pools.pool_through_affine,
        pools.slice_through_pointwise,
        pools.pool_into_product,
        convolutions.pool_batch_or_channels,
        convolutions.pool_into_tap_sums,
        convolutions.pool_before_convolution,
        convolutions.pool_into_kernel,
        convolutions.fold_scale_into_weights,
    ),
    ops.Extreme: (extremes.extreme_before_monotone,),
    ops.MaxPool: (extremes.extreme_before_monotone,),
    ops.Dot: (products.reassociate, products.product_through_affine, products.scale_by_diagonal),
    ops.Convolution: (convolutions.convolution_as_product,),
}
"""By the op on top of the term that they take."""
