"""What every kind of program shares: its file, its ports and its interface."""
