"""Running episodes concurrently, and recording their model calls."""
