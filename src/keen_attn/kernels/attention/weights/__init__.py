"""How scores become weights, and how that is differentiated."""
