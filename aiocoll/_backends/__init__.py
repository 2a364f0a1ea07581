"""Runs calls whose data a backend moves, and not the engine."""
