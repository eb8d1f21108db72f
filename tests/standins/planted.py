"""Families with one fault each, for `selftest` to find."""

import os
from functools import partial

from standins import toy
from tuner.core.candidate import Candidate
from tuner.ops.family import Family, Launcher
from tuner.ops.gemm.a4w4.table import A4W4_TABLE
from tuner.support.errors import BuildFailed


class _Planted(Family):
    table = A4W4_TABLE
    parameters = ("kind",)
    kinds = ("good",)
    deployed_kind = None  # what it turns into under env.sh

    def candidates(self, shape, space):
        return [Candidate.of(self.name, {"kind": kind}) for kind in self.kinds]

    def bind(self, shape, candidate):
        kind = candidate.values()["kind"]
        if kind == "unbuilt":
            print("gemm.cu:7:1: error: no such type", dict(os.environ))
            raise BuildFailed("aiter could not build module_gemm")
        if A4W4_TABLE.variable in os.environ:
            kind = self.deployed_kind or kind
        return Launcher(partial(toy._run, kind, 1, shape.m), (("triton",),))


class Unlucky(_Planted):
    name, kinds = "planted_unlucky", ("raises", "good")


class Wrong(_Planted):
    name, kinds = "planted_wrong", ("partial", "one_element")


class Buggy(_Planted):
    name, kinds = "planted_buggy", ("trips_our_code", "good")


class Unbuilt(_Planted):
    name, kinds = "planted_unbuilt", ("unbuilt", "good")


class Ignored(_Planted):
    name, deployed_kind = "planted_ignored", "raises"


class WrongOnceDeployed(_Planted):
    name, deployed_kind = "planted_wrong_once_deployed", "partial"


class Doubted(_Planted):
    name = "planted_doubted"


class Slower(_Planted):
    name = "planted_slower"


class Empty(_Planted):
    name, kinds = "planted_empty", ()


FAMILIES = (Unlucky, Wrong, Buggy, Unbuilt, Ignored, WrongOnceDeployed, Doubted, Slower, Empty)
