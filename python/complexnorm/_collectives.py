"""Pickles name this module."""

from ._core.collectives import GroupHandle

GroupHandle.__module__ = __name__
