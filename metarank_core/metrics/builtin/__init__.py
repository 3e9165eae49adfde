"""The built-in metrics. Every `@metric` function in a module of this package is found by the registry."""
