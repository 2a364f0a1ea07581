"""Arrays on a GPU, through CuPy's NCCL bindings. Importing this package imports neither."""
