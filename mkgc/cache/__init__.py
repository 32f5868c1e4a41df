"""The cached state of the manager and the workers, and the informers that fill it."""
