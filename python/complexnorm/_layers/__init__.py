"""The native layers, and the base classes that drop-ins share with them."""
