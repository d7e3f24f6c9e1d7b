"""Streaming writers for LMDB and NPZ files."""

from pyutils.datafiles._lmdb import write_lmdb
from pyutils.datafiles._npz import IncrementalNPZ

__all__ = ["IncrementalNPZ", "write_lmdb"]

IncrementalNPZ.__module__ = __name__
