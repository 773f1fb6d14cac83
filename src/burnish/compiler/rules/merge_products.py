"""x @ A, x @ B -> x @ [A B]"""

import torch
from torch.fx import Node

from burnish.codegen.matmul.match import partner
from burnish.compiler.rules.match import Match, Tensors
from burnish.core.graphs import Product, is_convex, shape, value


def merge_products(node: Node) -> Match | None:
    """Products that share the input `node` become one, which reads it once and fills the card better.

    Weights are read at each call, so they are joined at each call: this pays when there are many rows. Two products
    that meet in a pointwise op are left to the template that fuses them.
    """
    siblings = [product for product in map(Product.of, sorted(node.users)) if product and product.left is node]
    merged: list[Product] = []
    for product in siblings if len(siblings) > 1 else ():
        if _is_linear_layer(product) and not partner(product, siblings):
            merged += [product] * is_convex([each.node for each in (*merged, product)])
    if len(merged) < 2:
        return None

    def compute(tensors: Tensors) -> Tensors:
        widths = [product.sizes[2] for product in merged]
        rights = [tensors[product.right] for product in merged]
        # Joined in the layout they have, so that the copy reads and writes whole lines.
        right = (
            torch.cat([each.T for each in rights]).T if value(merged[0].right).stride(0) == 1 else torch.cat(rights, 1)
        )
        if any(product.bias for product in merged):
            biases = [tensors[each.bias] if each.bias else right.new_zeros(each.sizes[2]) for each in merged]
            wide = torch.addmm(torch.cat(biases), tensors[node], right)
        else:
            wide = tensors[node] @ right
        return {each.node: wide.narrow(1, sum(widths[:index]), widths[index]) for index, each in enumerate(merged)}

    return Match([product.node for product in merged], compute)


def _is_linear_layer(product: Product) -> bool:
    plain_bias = product.bias is None or shape(product.bias) == product.sizes[2:3]
    return len(shape(product.node)) == 2 and plain_bias and product.alpha == product.beta == 1
