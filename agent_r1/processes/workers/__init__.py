"""Keeping users' code from freezing a run: worker processes, and a watchdog for what stays in threads."""
