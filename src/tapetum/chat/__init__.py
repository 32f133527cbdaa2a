"""What each family's conversations look like as text: writing them, and reading a reply."""
