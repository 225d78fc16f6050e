"""A fake of the hosted Agents API."""
