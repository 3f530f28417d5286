"""Training scripts for `gradwatch demo`. Findings point into these files as they would into a user's."""
