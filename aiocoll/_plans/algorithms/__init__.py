"""The collective algorithms: pure functions from a rank, the hosts and the sizes to that rank's `Plan`.

Costs are given for p ranks on h hosts and an array of n elements. A rank that shares memory with no other is a host of
its own, so each algorithm between hosts is also the textbook algorithm on plain TCP.

Every wait in a plan is for an earlier tick or round, so a plan cannot deadlock unless one round does by itself. Rounds
avoid that by listing their messages in an order that all ranks share: the first unfinished one can then always move.
"""
