"""How history lies in a store."""
