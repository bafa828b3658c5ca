"""A loaded model behind HTTP: our own routes, those that existing clients speak, and one page."""
