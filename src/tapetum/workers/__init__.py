"""Child processes: starting and ending them, and a pool of workers that run calls."""
