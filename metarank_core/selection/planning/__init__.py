"""Which trial to run next: a forecast of each one's result, its cost, and a planner that weighs the two."""
