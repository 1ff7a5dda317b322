"""Image sizes and scale factors."""

Size = tuple[int, int]  # Width and height.


def compute_fit_scale(size: Size, long_side: int, max_scale_factor: float = 1) -> float:
    """Return the scale factor that makes the long side ``long_side``, or ``max_scale_factor`` if that is lower."""
    return min(long_side / max(size), max_scale_factor)


def compute_scaled_size(size: Size, scale_factor: float) -> Size:
    """Scale a size, and round each side to at least 1 pixel."""
    return max(1, round(size[0] * scale_factor)), max(1, round(size[1] * scale_factor))
