"""The audit log: records, the writer and queries. Needs no cluster."""
