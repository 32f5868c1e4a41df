"""Verdicts, stranded quota and anomalies. No I/O, no clock, and no mutated argument."""
