"""`aiocoll.elastic`: a loop of steps that goes on while ranks die, leave and come."""
