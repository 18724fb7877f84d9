"""The supervisor, through which every child process is started, limited and ended."""
