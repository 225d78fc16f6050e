"""Everything that happens during one call of an agent."""
