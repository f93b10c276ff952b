"""The parameters, the traced loss, its constraints and its derivatives."""
