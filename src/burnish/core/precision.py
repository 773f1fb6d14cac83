"""What the user's settings permit."""

import enum


class Tf32(enum.Flag):
    """Which float32 ops may round their operands to TF32."""

    NONE = 0
    PRODUCTS = enum.auto()
    CUDNN = enum.auto()
    """Convolutions and recurrent layers, which PyTorch permits by default."""
