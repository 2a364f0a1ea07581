"""The rules of who is in a group, as a state machine with no I/O. See docs/internals/membership.md."""
