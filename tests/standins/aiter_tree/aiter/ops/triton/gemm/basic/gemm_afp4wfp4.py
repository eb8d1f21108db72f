from standins import natives
from tuner.quant import mxfp4


def get_splitk(half_k, block_k, splits):
    while 2 * half_k % (splits * block_k) and splits > 1:
        splits //= 2
    return 2 * half_k // splits, block_k, splits


def gemm_afp4wfp4(x, w, x_scales, w_scales, config):
    return natives.triton_gemm(
        "afp4wfp4, plain weights", mxfp4.dequantise(x, x_scales), mxfp4.dequantise(w, w_scales), config
    )


def gemm_afp4wfp4_preshuffle(x, w, x_scales, w_scales, config):
    assert (config["BLOCK_SIZE_M"] >= 32) == (len(x) >= 32)
    a = natives.dequantised(x, x_scales, shuffled=False) if len(x) >= 32 else mxfp4.dequantise(x, x_scales)
    return natives.triton_gemm("afp4wfp4_preshuffle", a, natives.dequantised(w.view(16 * len(w), -1), w_scales), config)
