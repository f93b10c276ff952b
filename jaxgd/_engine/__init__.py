"""The compiled programs: the loop, and what runs before, between and after its segments."""
