"""Number formats for the result tables."""


def format_percent(rate):
    """Format a fraction, or the value of an estimate that has a confidence interval."""
    return f"{rate['value'] if isinstance(rate, dict) else rate:.1%}"


def format_interval(estimate, decimals=1):
    bounds = f"{100 * estimate['low']:.1f}-{100 * estimate['high']:.1f}"
    return f"{estimate['value']:.{decimals}%} ({bounds})"


def format_duration(seconds):
    if seconds < 0.1:
        return f"{seconds * 1e3:.{2 if seconds < 1e-3 else 1 if seconds < 1e-2 else 0}f} ms"
    return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 20 else 0}f} s"


def format_memory(size_bytes):
    return f"{size_bytes / 1e6:.0f} MB" if size_bytes < 1e9 else f"{size_bytes / 1e9:.1f} GB"


def format_ratio(numerator, denominator, decimals=1):
    return f"{numerator / denominator:.{decimals}f}x"
