"""Reading and writing task files."""
