Program = deserialize = export = None
