"""The chart, the worker roles and the image."""
