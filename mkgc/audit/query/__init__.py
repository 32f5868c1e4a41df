"""Audit log queries: sources -> reader -> scanner -> filters -> order, summary, verify or report."""
