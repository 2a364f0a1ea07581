"""Sockets whose two ends have proved that they hold the job's token."""
