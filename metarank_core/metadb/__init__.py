"""The meta-database: records and snapshots in a folder or a bucket. docs/store.md describes the format."""
