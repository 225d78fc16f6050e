"""The model protocols, as codecs without I/O."""
