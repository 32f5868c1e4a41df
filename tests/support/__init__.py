"""Shared test helpers. The fixtures that provide them are in tests/conftest.py."""
