"""Arithmetic on sizes. Triton's own versions cost microseconds on the host."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int) -> int:
    """The side of the smallest tile that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()
