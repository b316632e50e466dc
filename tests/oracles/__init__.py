"""Dense fp64 definitions of the operators. They share no code with the library."""
