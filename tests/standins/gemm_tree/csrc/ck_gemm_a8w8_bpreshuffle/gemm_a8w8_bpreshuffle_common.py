from types import SimpleNamespace

kernels_list = {
    index: SimpleNamespace(name=f"a8w8_bpreshuffle_{m}x64x128", MPerBLOCK=m, NPerBLOCK=64, KPerBLOCK=128)
    for index, m in enumerate((16, 32, 64))
}
