"""Whether a point is a minimum, whether a run has diverged, and why."""
