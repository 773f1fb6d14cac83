"""The pooling template: max and average pooling with the pointwise work around it."""
