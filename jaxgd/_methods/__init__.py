"""One file for each method, and the choice among them."""
