"""One function for each command. Each imports its job when it runs, so that `--help` stays quick."""
