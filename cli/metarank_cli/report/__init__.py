"""A recommendation as one self-contained HTML page."""
