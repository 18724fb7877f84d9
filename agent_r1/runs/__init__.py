"""What a run leaves on disk, and what it shows in the terminal."""
