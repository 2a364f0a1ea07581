"""Changes of who is in a group, and the vote on them: `agree`, `recover`, `admit` and `join`."""
