"""The convolution template."""
