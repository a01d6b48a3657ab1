"""What people see of a program."""
