"""`dojoc check`: compares a program with its model's own framework."""
