"""As setup.py, but it leaves out the CPU binary, which `make build` has compiled already."""

from setuptools import setup

from build_backend import build_module

if __name__ == "__main__":
    arguments = build_module("install").setup_arguments()
    cuda = [each for each in arguments["ext_modules"] if each.name == "complexnorm._cuda"]
    setup(**{**arguments, "ext_modules": cuda})
