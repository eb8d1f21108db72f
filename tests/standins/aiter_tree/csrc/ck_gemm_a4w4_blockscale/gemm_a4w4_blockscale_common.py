from types import SimpleNamespace

kernels_list = {
    index: SimpleNamespace(name=f"a4w4_blockscale_256x{m}x128x128", MPerBLOCK=m, NPerBLOCK=128, KPerBLOCK=k)
    for index, (m, k) in enumerate([(32, 128), (64, 128), (128, 32)])
}
