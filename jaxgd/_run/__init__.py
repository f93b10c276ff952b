"""Takes a run from its start to its end: the driver, continuing, callbacks and progress."""
