"""The `jaxcoll` command."""
