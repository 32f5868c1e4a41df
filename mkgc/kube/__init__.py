"""Kubernetes clients, lists, watches and Leases. Independent of Kueue."""
