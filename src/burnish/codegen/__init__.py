"""From a region of a graph to kernel source, and from source to binaries."""
