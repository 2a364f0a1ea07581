"""What users call, and the one way in which a call starts."""
