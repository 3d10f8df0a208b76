"""Builds the kernels against the installed torch. The work is in python/complexnorm/_build."""

from setuptools import setup

from build_backend import build_module

setup(**build_module("install").setup_arguments())
