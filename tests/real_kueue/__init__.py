"""mkgc beside a real Kueue."""
