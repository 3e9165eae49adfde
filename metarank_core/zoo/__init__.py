"""Name, describe and load candidate models."""
