"""Checks what users pass, once, and turns it into parts."""
