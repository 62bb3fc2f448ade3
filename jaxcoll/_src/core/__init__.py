"""What every op shares: groups, tracing, routes, lowering and settings."""
