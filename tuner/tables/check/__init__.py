"""Every reason why aiter would crash on, ignore or misuse a row."""
