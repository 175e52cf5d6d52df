"""`explain` and `doctor`."""
