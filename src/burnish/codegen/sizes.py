"""Arithmetic on the sizes of tiles."""

LEAST_TILE = 16  # of a tensor core's product
_SHARED_KB = {80: 163, 90: 227, 100: 227}  # by architecture


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def padded(size: int) -> int:
    return max(LEAST_TILE, next_power_of_2(size))


def most_shared_bytes(arch: int) -> int:
    """Of a block, where no card is at hand to ask. Every architecture from sm_80 on gives at least 99 KB."""
    return _SHARED_KB.get(arch, 99) << 10
