"""Whole jobs, shared by the command, the Python calls and the Prefect tasks."""
