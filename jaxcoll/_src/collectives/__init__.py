"""The collectives that lax also has, and broadcast."""
