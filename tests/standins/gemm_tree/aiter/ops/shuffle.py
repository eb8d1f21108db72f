def shuffle_weight(weights, layout):
    raise RuntimeError("only releases with int8 ASM kernels need this")
