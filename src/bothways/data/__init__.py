"""Reading users' files as people really save them, and writing results without losing anything."""
