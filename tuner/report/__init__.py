"""Results for people to read: in the terminal, in a pull request, and as a page."""
