"""aiter's batched Triton GEMMs, with which latent attention absorbs its weights. They read JSON files, and no table."""
