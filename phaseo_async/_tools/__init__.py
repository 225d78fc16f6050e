"""The user's tools, described: names, schemas and the context they run in."""
