"""Standard errors of a fit."""
