"""A garbage collector for Kueue's MultiKueue."""

__version__ = "0.2.0"
