"""What a call is: the table of collectives, the arrays and objects that they take, and the checks on those."""
