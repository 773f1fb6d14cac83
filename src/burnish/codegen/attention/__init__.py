"""The attention template: two products with a softmax between them, in one pass over the keys."""
