"""Built-in generators of training and test data, which `--data task:NAME` names. Plain Python only."""
