from standins import natives
from tuner.quant import mxfp4


def gemm_a16wfp4_preshuffle(x, w, w_scales, config):
    weights = natives.dequantised(w.view(16 * len(w), -1), w_scales)
    return natives.triton_gemm("a16wfp4", mxfp4.round_trip(x, "triton"), weights, config)
