"""What an agent is written against."""
