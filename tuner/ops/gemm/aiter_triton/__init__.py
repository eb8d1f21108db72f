"""What aiter's Triton GEMMs share, whatever their types. They read JSON files, and no table."""
