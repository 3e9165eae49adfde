"""The schedules and triggers that run the flows, and the ways to host them."""

import metarank_flows  # noqa: F401 (turns telemetry off before Prefect is imported)
