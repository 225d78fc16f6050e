"""The three protocols, as requests to bytes and bytes to responses. Nothing here does I/O."""
