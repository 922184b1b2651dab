"""`muster diagnose`: a parser for each kind of saved output, and `diagnosis`, which joins them."""
