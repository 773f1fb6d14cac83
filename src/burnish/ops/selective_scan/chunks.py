"""The chunk size for a sequence's length. `burnish ops selective_scan --bench` times every size on each case."""

from burnish.codegen.sizes import next_power_of_2

SIZES = (16, 32, 64, 128)

# Up to this length, this size: a short sequence should not be mostly padding. On an H200, from 128 steps to 16K, 128
# never won, since its tile takes a second warp and the scan then goes through shared memory.
_BY_LENGTH = ((16, 16), (32, 32))
_BEYOND = 64
_WARP_TILE_ELEMENTS = 1024

MOST_TILE_ELEMENTS = 4096  # of [states, chunk]: 16 for each thread of 8 warps, the most that may use 255 registers


def chunk_size(length: int, states: int) -> int:
    """The table's size, or less where one warp could not hold so many states."""
    wanted = next((size for longest, size in _BY_LENGTH if length <= longest), _BEYOND)
    return max(SIZES[0], min(wanted, _WARP_TILE_ELEMENTS // next_power_of_2(int(states))))


def for_training(chunk: int) -> int:
    """The backward holds more tiles in registers, so one warp takes half as many steps."""
    return max(SIZES[0], chunk // 2)
