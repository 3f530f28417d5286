"""The agent: the step path, and the dispatch of its events to the rules."""
