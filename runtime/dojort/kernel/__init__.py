"""What one core computes in one instruction: bodies, operand accesses and their NumPy evaluation."""
