"""Tools that work on a whole model or installation."""
