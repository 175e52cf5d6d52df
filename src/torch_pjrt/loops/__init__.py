"""Loops and branches inside a program. A body that cannot be captured runs in Python."""
