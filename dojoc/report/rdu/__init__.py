"""What people see of a program for PCUs and PMUs."""
