"""Prefect flows, and the server and cluster that they run on."""

import metarank_tasks  # noqa: F401 (turns telemetry off before Prefect is imported)
