"""The program behind `make check-gpu`, and its tests."""
