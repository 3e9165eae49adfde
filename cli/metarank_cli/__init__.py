"""The `metarank` command."""
