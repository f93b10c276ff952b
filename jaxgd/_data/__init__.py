"""Tables, batching, the shuffle, arrays on disk, loaders and sparse rows."""
