"""Arithmetic on the sizes of tiles."""


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()
