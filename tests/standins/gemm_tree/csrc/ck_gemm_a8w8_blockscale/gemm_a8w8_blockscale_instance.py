from types import SimpleNamespace

candidate_kernels_dict = {
    index: SimpleNamespace(name=f"a8w8_blockscale_{m}x64x128", MPerBLOCK=m, NPerBLOCK=64, KPerBLOCK=128)
    for index, m in enumerate((16, 32, 64))
}
