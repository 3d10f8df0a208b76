"""The measurements on a GPU. `make check-gpu` runs them as its benchmark step."""
