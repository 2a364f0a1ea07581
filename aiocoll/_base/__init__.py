"""Helpers that know nothing of collectives: users' values, threads, exit, fork and the machine."""

import logging

log = logging.getLogger("aiocoll")
