"""Chooses the layout of a convolutional network as a whole, before its regions are cut.

A kernel has its strides built in. Inductor runs most networks channels-last, so a kernel that was made for the
model's own layout would be tuned against the wrong baseline, and would stand between two transposing copies.
"""

import operator

import torch
from torch.fx import Graph, Node

from burnish.codegen.pool.window import Pooling
from burnish.compiler.editing import add_call, add_copy_like, evaluate, is_view
from burnish.compiler.partition import random_work
from burnish.core import inductor_api, torch_api
from burnish.core.graphs import Product, has_static_tensors, shape, value
from burnish.core.tensors import TensorSpec, is_static

aten, prims = torch.ops.aten, torch.ops.prims

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_LEAST_CHANNELS = 8  # of a half type make the 16 bytes that one thread loads
_TAKE_ANY_STRIDES = {
    aten._unsafe_index.Tensor,
    aten.cat.default,
    aten.constant_pad_nd.default,
    aten.convolution.default,
    operator.getitem,
    prims.convert_element_type.default,
}


def choose_layouts(graph: Graph) -> None:
    """Put channels last from each convolution that leads to another, as far as nothing can see the difference."""
    flexible = set(filter(_takes_any_strides, graph.nodes)) - random_work(graph)
    leading = _leading_convolutions(graph, flexible)
    if not leading or not inductor_api.prefers_channels_last(graph):
        return
    watchers, changed = _stride_watchers(graph, flexible), set[Node]()
    for node in list(graph.nodes):
        old = node.meta.get("val")
        if not changed.isdisjoint(node.all_input_nodes):
            _trace_again(node)
        elif node not in leading:
            continue
        new = _with_channels_last(node) if node in leading else node
        if _specs(new.meta["val"]) == _specs(old):
            continue
        changed.add(new)
        if isinstance(old, torch.Tensor) and (users := [user for user in new.users if user in watchers]):
            with graph.inserting_before(min(users)):
                restored = node if new is not node and _specs(value(node)) == _specs(old) else add_copy_like(new, old)
            for user in users:
                user.replace_input_with(new, restored)
    graph.eliminate_dead_code()


def _is_convolution(node: Node) -> bool:
    return node.target is aten.convolution.default and has_static_tensors(node) and len(shape(node)) in _FORMATS


def _takes_any_strides(node: Node) -> bool:
    fakes = torch_api.tree_leaves(node.meta.get("val"))
    if node.op != "call_function" or "as_strided" in str(node.target) or not all(map(is_static, fakes)):
        return False
    if is_view(node):
        return node.target is not aten.view.dtype
    is_tagged = not {torch.Tag.pointwise, torch.Tag.reduction}.isdisjoint(getattr(node.target, "tags", ()))
    return is_tagged or node.target in _TAKE_ANY_STRIDES or bool(Pooling.of(node) or Product.of(node))


def _leading_convolutions(graph: Graph, flexible: set[Node]) -> set[Node]:
    reaching: set[Node] = set()
    for node in reversed(graph.nodes):
        if _is_convolution(node):
            reaching.add(node.all_input_nodes[0])
        elif node in reaching and node in flexible and not Product.of(node):
            reaching.update(node.all_input_nodes)
    return {node for node in reaching if _is_convolution(node) and shape(node)[1] >= _LEAST_CHANNELS}


def _stride_watchers(graph: Graph, flexible: set[Node]) -> set[Node]:
    """The nodes whose operands must keep their strides, and the views that lead to them, which must stay views."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        aliases = is_view(node) or (node.target is operator.getitem and is_view(node.all_input_nodes[0]))
        if node not in flexible or (aliases and not found.isdisjoint(node.users)):
            found.add(node)
    return found


def _trace_again(node: Node) -> None:
    try:
        node.meta["val"] = evaluate(node, {})
    except (ValueError, RuntimeError):  # a view that the new strides cannot express
        (source,) = node.all_input_nodes
        with node.graph.inserting_before(node):
            dense = add_call(node.graph, aten.clone.default, source, memory_format=torch.contiguous_format)
        node.replace_input_with(source, dense)
        node.meta["val"] = evaluate(node, {})


def _with_channels_last(convolution: Node) -> Node:
    """The copy is pointwise work, so it joins the convolution's kernel and costs no pass."""
    memory_format = _FORMATS[len(shape(convolution))]
    if value(convolution).is_contiguous(memory_format=memory_format):
        return convolution
    with convolution.graph.inserting_after(convolution):
        copy = add_call(convolution.graph, aten.clone.default, convolution, memory_format=memory_format)
    convolution.replace_all_uses_with(copy, delete_user_cb=lambda user: user is not copy)
    return copy


def _specs(fakes: object) -> list[TensorSpec]:
    return [TensorSpec.of(each) for each in torch_api.tree_leaves(fakes) if isinstance(each, torch.Tensor)]
