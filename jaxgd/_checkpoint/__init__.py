"""Saves a run, recognises it again and reads it back."""
