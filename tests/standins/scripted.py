"""A live runner in this process, on a pretended gfx950, whose outcomes a test scripts."""

from dataclasses import dataclass, field
from pathlib import Path

from standins import AITER_TREE
from tuner.aiter.tree import AiterTree
from tuner.core.machine import Device, Machine
from tuner.core.outcomes import Failed, Measured
from tuner.measure.proof import Proof, StepTimes
from tuner.ops import as_written
from tuner.ops.family import chosen_by, default_for
from tuner.ops.registry import families_on, family_types, op_of
from tuner.runners import Runner
from tuner.tables.comparison import LayerGain
from tuner.tables.writing import parse_text


def tile_of(candidate):
    return str(candidate.values().get("kernelName", "default")).rpartition("_")[2].removesuffix("E")


def times(default=20.0, others=15.0, **by_tile):
    """A script: `t64x128=5.0` gives that tile its time or its failure."""
    return lambda shape, c: default if tile_of(c) == "default" else by_tile.get(f"t{tile_of(c)}", others)


@dataclass
class ScriptedRunner(Runner):
    """`script` gives a candidate's time or its failure, and `on_verify` a key's fault or doubt."""

    script: object = lambda shape, candidate: 10.0
    on_verify: object = lambda key: {}
    tree: object = AITER_TREE
    on_step: object = lambda served: 0.0
    cu_num: int = 256
    tried: list = field(default_factory=list)

    mode = "live"
    devices = slots = 1

    def __post_init__(self):
        self.machine = Machine(Device("gfx950", self.cu_num, "scripted", "cpu"), {}, AiterTree(self.tree))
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

    def prove(self, files, claims):
        return [Proof(claim.key, claim.source, **self.on_verify(claim.key)) for claim in claims]

    def time_step(self, before, after, query):
        """Each layer takes what the script says of the row that serves it, and `on_step` gives what the step adds."""
        sides = [[self._served(files, layer.shape) for layer in query.layers] for files in (before, after)]
        gains = [
            LayerGain(name, times, str(shape), self.script(shape, old), self.script(shape, new))
            for (name, times, shape, _), old, new in zip(query.layers, *sides, strict=True)
        ]
        shapes = [layer.shape for layer in query.layers]
        old = sum(gain.count * gain.before_us for gain in gains) + self.on_step(
            dict(zip(shapes, sides[0], strict=True))
        )
        new = sum(gain.count * gain.after_us for gain in gains) + self.on_step(dict(zip(shapes, sides[1], strict=True)))
        return StepTimes(gains, [old] * 3, [new] * 3, {}, "scripted")

    def _served(self, files, shape):
        fmt = op_of(shape).table
        row = parse_text(Path("staged"), files[fmt.variable], fmt).lookup("gfx950", self.cu_num, shape)
        if not row:
            return default_for(self.families.values(), shape)
        return chosen_by(self.families.values(), row) or as_written.candidate_of(row)

    def build(self, files, module, rows):
        return " ".join(row.cells["kernelName"] for row in rows).encode()
