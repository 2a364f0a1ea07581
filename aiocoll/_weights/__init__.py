"""Publishes weights to subscribers, over a pool's public calls. docs/internals/weights.md says how."""
