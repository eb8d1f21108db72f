"""A live runner in this process, on a pretended gfx950, whose outcomes a test scripts."""

from dataclasses import dataclass, field

from standins import AITER_TREE
from tuner.aiter.tree import AiterTree
from tuner.machine import Device, Machine
from tuner.ops.registry import families_on, family_types
from tuner.outcomes import Failed, Measured
from tuner.verify.proof import Proof


@dataclass
class ScriptedRunner:
    """`script` gives a candidate's time or its failure, and `on_verify` a key's fault or doubt."""

    script: object = lambda shape, candidate: 10.0
    on_verify: object = lambda key: {}
    tree: object = AITER_TREE
    tried: list = field(default_factory=list)

    mode = "live"
    devices = slots = 1

    def __post_init__(self):
        self.machine = Machine(Device("gfx950", 256, "scripted", "cpu"), {}, AiterTree(self.tree))
        self.families = families_on(self.machine, [family for family in family_types() if family.name == "aiter_asm"])
        self.families["aiter_asm"].probe = lambda run: []

    def _outcome(self, shape, candidate):
        found = self.script(shape, candidate)
        return found if isinstance(found, Failed) else Measured((found,), 0.0)

    def run(self, shape, candidate, best_us=None):
        self.tried.append(candidate)
        return self._outcome(shape, candidate)

    def audit(self, shape, candidate):
        return None

    def race(self, shape, candidates):
        return [self._outcome(shape, candidate) for candidate in candidates]

    def verify(self, directory, keys):
        return [Proof(key, "table", **self.on_verify(key)) for key in keys]

    def cancel(self):
        pass

    resume = close = cancel
