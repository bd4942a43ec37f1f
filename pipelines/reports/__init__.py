"""Text, charts and web pages for people. They are made from stored files only."""
