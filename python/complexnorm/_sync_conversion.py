"""Pickles name this module."""

from ._drop_ins.children import AnyRankBatchNorm

AnyRankBatchNorm.__module__ = __name__
