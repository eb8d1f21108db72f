"""The files of a directory of results, and users' tables: reading, editing, writing and checking them."""
