"""The chunk size for a sequence's length.

The table is a guess from register counts, and has not been measured on any card. To tune it, run
`burnish ops selective_scan --bench`, which times every size on each case.
"""

from burnish.codegen.sizes import next_power_of_2

SIZES = (16, 32, 64, 128, 256)

# Up to this length, this size. A short sequence should not be mostly padding, and a long one should save few states.
_BY_LENGTH = ((16, 16), (32, 32), (4096, 64))
_BEYOND = 128

MOST_TILE_ELEMENTS = 4096  # of [states, chunk]: 16 for each thread of 8 warps, the most that may use 255 registers


def chunk_size(length: int, states: int) -> int:
    """The table's size, or less where there are too many states for it."""
    wanted = next((size for longest, size in _BY_LENGTH if length <= longest), _BEYOND)
    return max(SIZES[0], min(wanted, MOST_TILE_ELEMENTS // next_power_of_2(int(states))))
