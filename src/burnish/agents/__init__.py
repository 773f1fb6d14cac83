"""The steps by which a coding agent writes kernels, and the MCP server that offers them."""
