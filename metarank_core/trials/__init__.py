"""Try models on one dataset against a clock, and keep the best one in a folder."""
