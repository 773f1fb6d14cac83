"""Reductions over one set of axes, with the pointwise work before, between and after them."""
