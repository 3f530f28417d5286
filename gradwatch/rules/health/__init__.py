"""Training that goes on without learning."""
