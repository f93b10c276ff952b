"""The steps, their state, and what watches them."""
