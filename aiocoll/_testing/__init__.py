"""`python -m aiocoll._testing` is one rank of `testing.run_in_processes`."""
