"""Kueue's objects and configuration, in every API version, as mkgc's records."""
