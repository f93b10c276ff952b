"""The public calls: their signatures, argument checks, and the assembly of a problem."""
