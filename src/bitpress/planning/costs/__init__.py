"""What a job will take in time and memory, from its shapes alone."""
