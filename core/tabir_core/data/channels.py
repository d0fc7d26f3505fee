"""Where an array that holds one image has its channels."""


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """No image is narrower than 4 pixels, so a shorter last side counts channels."""
    return len(shape) == 3 and shape[2] < 4


def channels_first(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Channels, height and width, from a shape of two or three sides."""
    first, second, third = (1, *shape)[-3:]
    return (third, first, second) if has_channels_last(shape) else (first, second, third)
