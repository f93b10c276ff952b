"""The host side of a run: segments, progress, callbacks and checkpoints."""
