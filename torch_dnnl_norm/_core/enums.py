"""oneDNN v3's enumerations, with its values."""

import enum
import operator


class Flags(enum.IntFlag):
    """Options of a BatchNorm layer or primitive."""

    NONE = 0
    USE_GLOBAL_STATS = 1
    USE_SCALE = 2
    USE_SHIFT = 4
    FUSE_NORM_RELU = 8
    FUSE_NORM_ADD_RELU = 16
    USE_SCALESHIFT = USE_SCALE | USE_SHIFT

    @classmethod
    def from_v2(cls, bits: int) -> "Flags":
        """Translates flags from the numbering of MKL-DNN and oneDNN v1 and v2."""
        bits = _known_bits(bits, sum(_V2_FLAGS))
        flags = cls.NONE
        for bit, flag in _V2_FLAGS.items():
            if bits & bit:
                flags |= flag
        return flags


class PropKind(enum.IntEnum):
    """Which pass a primitive computes."""

    FORWARD_TRAINING = 64
    FORWARD_INFERENCE = 96
    BACKWARD = 128
    BACKWARD_DATA = 160


class PrimitiveKind(enum.IntEnum):
    """Which operation a primitive computes."""

    LRN = 8
    BATCH_NORMALIZATION = 9


class Algorithm(enum.IntEnum):
    """Where an LRN window lies."""

    LRN_ACROSS_CHANNELS = 0xAFF
    LRN_WITHIN_CHANNEL = 0xBFF


_V2_FLAGS = {
    1: Flags.USE_GLOBAL_STATS,
    2: Flags.USE_SCALESHIFT,
    4: Flags.FUSE_NORM_RELU,
    8: Flags.USE_SCALE,
    16: Flags.USE_SHIFT,
    32: Flags.FUSE_NORM_ADD_RELU,
}

RELU_FLAGS = Flags.FUSE_NORM_RELU | Flags.FUSE_NORM_ADD_RELU


def _known_bits(bits: int, known: int) -> int:
    try:
        bits = operator.index(bits)
    except TypeError:
        raise TypeError(f"expected flags to be Flags or an int, but got {bits!r}") from None
    if bits & ~known:
        raise ValueError(f"expected flags within {known:#x}, but got unknown bits in {bits:#x}")
    return bits


def checked_flags(flags: int) -> Flags:
    return Flags(_known_bits(flags, 2 * int(max(Flags)) - 1))
