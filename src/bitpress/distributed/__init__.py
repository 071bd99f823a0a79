"""Several ranks on one job: meeting, watching each other, and sharing out rows, experts and solving."""
