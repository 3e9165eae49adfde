"""Prefect tasks: thin wrappers around the core."""

import os

# Prefect reads this as it is imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
