"""One read-only pass over the fleet, and what plan, explain and doctor make of it."""
