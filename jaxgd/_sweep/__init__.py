"""Many runs at once: their states on the host, and the groups in which they are advanced."""
