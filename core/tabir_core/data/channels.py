"""Infers from an image's shape whether its channels come first or last."""


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Returns whether the last axis holds the channels. It does if it is under 4, since no image is that narrow."""
    return len(shape) == 3 and shape[2] < 4


def channels_first(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns an image's channels, height and width, from a shape with two or three axes."""
    first, second, third = (1, *shape)[-3:]
    return (third, first, second) if has_channels_last(shape) else (first, second, third)
