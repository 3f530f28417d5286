"""`gradwatch run` puts this folder on the path of every Python that its job starts."""
