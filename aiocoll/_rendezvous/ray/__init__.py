"""Ray as a launcher. Only `caller.py` and `client.py` may be imported by a program that has not imported Ray."""
