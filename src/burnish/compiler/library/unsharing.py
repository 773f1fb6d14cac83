"""Gives a call its own copies of the views, casts and masks that it shares, since it replaces all that it covers."""

from torch.fx import Node

from burnish.codegen.attention.digits import is_move
from burnish.compiler.constants import add_number, is_written_number
from burnish.compiler.library.reading import is_cast
from burnish.compiler.library.sighting import Call
from burnish.core.graphs import value


def unshare(call: Call) -> bool:
    """Whether it changed the graph. It does not if the rest of the graph needs real work from inside the call."""
    inside = {node for node in call.covered() if node.op == "call_function"}
    numbers = set(filter(is_written_number, inside))
    operands, dependent, shared = set(call.operands.values()), set[Node](), set[Node]()
    for node in sorted(inside):
        if any(each in operands or each in dependent for each in node.all_input_nodes):
            dependent.add(node)
    for node in sorted(inside - call.results.keys(), reverse=True):
        if any(user not in inside or user in shared for user in node.users):
            shared.add(node)
    if not all(is_move(node) or is_cast(node) for node in shared & dependent):
        return False

    copies: dict[Node, Node] = {}
    for node in sorted(shared | numbers):
        with node.graph.inserting_before(node):  # so that equal layers keep equal regions
            if node in numbers:  # as an input of the region, it would be drawn
                copies[node] = add_number(node, value(node).device)
            else:
                copies[node] = node.graph.node_copy(node, lambda each: copies.get(each, each))
    for node, copy in copies.items():
        for user in [each for each in node.users if each in inside and each not in copies]:
            user.replace_input_with(node, copy)
    for node in numbers - shared:
        node.graph.erase_node(node)
    return bool(copies)
