"""Showing results: terminal tables, HTML and CSV. Users' text stays text in all of them."""
