def get_padded_M(tokens):
    return 1 << (tokens - 1).bit_length()
