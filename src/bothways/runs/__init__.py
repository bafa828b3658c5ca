"""What training stores, and finding it again. Files only: nothing here imports PyTorch."""
