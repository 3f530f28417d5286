"""What is remembered across steps, and shared by the rules. Nothing here reports a finding."""
