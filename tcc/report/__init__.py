"""Renders HTML reports. Each is one self-contained page, with no script or external file."""
