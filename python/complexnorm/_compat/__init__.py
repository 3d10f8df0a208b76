"""Drop-ins for other libraries' layers: a table, one layer that reads it, and a converter."""
