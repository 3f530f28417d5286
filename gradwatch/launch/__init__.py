"""`gradwatch run`: starts the script, finds its models and follows its workers."""
