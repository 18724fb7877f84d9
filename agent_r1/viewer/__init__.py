"""The local web viewer of run folders. Its JSON routes are internal: they serve its own page, and may change."""
