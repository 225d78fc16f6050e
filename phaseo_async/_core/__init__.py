"""Plain data and the rules about it. Nothing here does I/O."""
