"""Small programs on jaxcoll, each checked against one device: `python -m examples`."""
