"""What the methods are compared with, one a file."""
