"""The way of a model: capture, rewrite, partition, tune, stitch, confirm."""
