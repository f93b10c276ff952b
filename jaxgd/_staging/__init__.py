"""Turns Python functions into values that can key a cache of compiled programs."""
