"""The command line: a thin shell. Commands import PyTorch only after their input has been checked."""
