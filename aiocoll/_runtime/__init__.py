"""One process's part in a job: its threads, its listeners, and the connections of each group."""
