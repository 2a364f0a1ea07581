"""What each rank sends, receives and reduces in a collective. Pure functions, with no I/O."""
