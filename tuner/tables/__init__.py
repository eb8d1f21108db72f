"""aiter's file formats, and the files that we keep beside them."""
