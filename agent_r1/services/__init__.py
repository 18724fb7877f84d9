"""Starting, checking and calling HTTP services."""
