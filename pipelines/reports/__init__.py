"""Text, charts and web pages for people to read. They are made from stored files only."""
