"""`train` and `evaluate`: sets a method up, and drives its rounds."""
