"""Tells users what went wrong: the wording of faults, and traces."""
