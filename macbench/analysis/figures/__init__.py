"""A trial's and a point's figures, and the checks on them."""
