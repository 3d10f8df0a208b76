"""Pickles name this module."""

from ._tools.sync import AnyRankBatchNorm

AnyRankBatchNorm.__module__ = __name__
