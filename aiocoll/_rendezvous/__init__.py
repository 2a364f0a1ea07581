"""How processes find each other before they have a group."""
