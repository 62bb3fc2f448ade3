"""The implementation. Only the names in jaxcoll/__init__.py are public."""
