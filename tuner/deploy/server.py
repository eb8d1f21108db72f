"""What a server has without us: the tables that it would resolve if it started in this shell."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tuner.aiter import jit
from tuner.aiter.tree import AiterTree
from tuner.core.merge import key_as_read, merge_over_shipped, merge_tables
from tuner.core.table import Key, Row, Table
from tuner.core.versions import installed_versions
from tuner.deploy import guard, sglang
from tuner.ops.engine_files import YOURS, EngineFiles
from tuner.ops.identity import open_table
from tuner.ops.operation import Operation
from tuner.ops.registry import aiter_operations, engine_families, op_of
from tuner.tables import dispatch
from tuner.tables.manifest import RunRecord

DIRECTORY = "deploy"
ENGINES = ("sglang", "vllm")  # whose installation bears on the tables
STOCK, DEFAULT = "aiter's own row", "the default"


def deployed_name(op: Operation, is_alone: bool = False) -> str:
    return f"{DIRECTORY}/{guard.ALONE}/{op.table.file_name}" if is_alone else f"{DIRECTORY}/{op.table.file_name}"


class UsersTables(NamedTuple):
    """This is the files that the user has named in one of aiter's variables."""

    value: str
    is_set: bool  # and so aiter reads nothing else; else they are only remembered from an earlier overlay


@dataclass(frozen=True)
class Server:
    tree: AiterTree | None
    users: Mapping[str, UsersTables] = field(default_factory=dict)  # by variable
    engines: Mapping[str, Path | None] = field(default_factory=dict)  # that it may be, and where each is installed
    architecture: str = ""  # of its model, where that is known
    rocm_build: str = ""  # where the server is on another machine; see `rocm`
    folders: Mapping[EngineFiles, str] = field(default_factory=dict)  # that the user has named to an engine
    _identities: dict[EngineFiles, str] = field(default_factory=dict, init=False, compare=False)
    _tables: dict[Operation, Table] = field(default_factory=dict, init=False, compare=False)
    _indexes: dict[Operation, dict[Key, Row]] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def found(
        cls,
        directory: Path,
        tree: AiterTree | None,
        run: RunRecord | None,
        environment: Mapping[str, str] = os.environ,
        asked: Mapping[str, Path] | None = None,
    ) -> "Server":
        """Looks at the variables and the installed engines. What `directory` has deployed is not the server's own.

        `asked` says where the engine of a launch command is.
        """
        variables = (op.table.variable for op in aiter_operations())
        users = {variable: _users_tables(variable, directory, environment) for variable in variables}
        installed = dict(asked or {name: root for name in ENGINES if (root := guard.package_root(name))})
        engines: dict[str, Path | None] = dict(installed)
        if run and run.engine in installed:
            engines = {run.engine: installed[run.engine]}
        elif run and run.engine:
            engines[run.engine] = None
        theirs = {name: tables for name, tables in users.items() if tables}
        folders = {family.files: family.files.own_folder(environment) for family in engine_families()}
        return cls(tree, theirs, engines, run.architecture if run else "", folders=folders)

    @classmethod
    def starting(
        cls, directory: Path, tree: AiterTree | None, run: RunRecord | None, environment: Mapping[str, str] = os.environ
    ) -> "Server":
        """Does as `found`, but leaves out tables of the user's that only deploy/ remembers."""
        found = cls.found(directory, tree, run, environment)
        return replace(found, users={name: tables for name, tables in found.users.items() if tables.is_set})

    @cached_property
    def rocm(self) -> str:
        """See jit.rocm_build."""
        return self.rocm_build or jit.rocm_build()

    @cached_property
    def aiter_build(self) -> str:
        """See jit.aiter_build, which reads all of aiter's kernel sources."""
        return jit.aiter_build(self.tree.root) if self.tree else ""

    def identity(self, files: EngineFiles) -> str:
        """See EngineFiles.identity."""
        if files not in self._identities:
            self._identities[files] = files.identity(self.folders.get(files, ""))
        return self._identities[files]

    def with_variables_unset(self) -> "Server":
        """Returns the same server in a shell without the user's variables. Their rows stay, over all the others."""
        if not any(tables.is_set for tables in self.users.values()):
            return self
        return replace(self, users={name: tables._replace(is_set=False) for name, tables in self.users.items()})

    def with_variables_set(self) -> "Server":
        """Returns the same server in a shell that has the user's variables."""
        return replace(self, users={name: tables._replace(is_set=True) for name, tables in self.users.items()})

    def table(self, op: Operation) -> Table:
        """Returns the table that it resolves."""
        if op not in self._tables:
            users = self.users.get(op.table.variable)
            layers = [_read(op, users.value)] if users else []
            if not (users and users.is_set):
                layers.append(self._installed(op))
            self._tables[op] = merge_tables(layers, self.tree).table if users else layers[0]
        return self._tables[op]

    def _installed(self, op: Operation) -> Table:
        table = merge_over_shipped([Table(op.table)], self.tree).table
        if not (self.tree and (root := self.engines.get("sglang"))):
            return table
        rocm, has_flydsl = installed_versions(None).get("rocm", ""), find_spec("flydsl") is not None
        return merge_tables([sglang.with_its_rows(table, root, self.architecture, rocm, has_flydsl)], self.tree).table

    def files(self, ops: Iterable[Operation]) -> dict[str, str]:
        """Returns the text of each of these tables, by its variable."""
        return {op.table.variable: self.table(op).render() for op in ops}

    def row_for(self, key: Key) -> Row | None:
        """Returns the row that serves a call of the key's shape, as this aiter tells keys apart."""
        op = op_of(key.shape)
        if op not in self._indexes:
            self._indexes[op] = {key_as_read(row.key, op.table, self.tree): row for row in self.table(op).rows}
        keys = (key._replace(shape=shape) for shape in key.shape.lookup_order(self.tree))
        return next(filter(None, (self._indexes[op].get(key_as_read(key, op.table, self.tree)) for key in keys)), None)

    def source_of(self, row: Row) -> str:
        """Says whose row it is."""
        variable, file = op_of(row.key.shape).table.variable, Path(row.origin.rpartition(":")[0])
        if variable in self.users and file in guard.named_files(self.users[variable].value):
            return f"a row of {variable}"
        root = self.engines.get("sglang")
        return "SGLang's own row" if root and file.is_relative_to(root / "sglang") else STOCK

    def described(self, is_amd: bool) -> str:
        """Names its tables in a sentence."""
        if self.users:
            return f"the tables of {', '.join(self.users)}"
        if not is_amd:
            return "the default kernels"
        return "aiter's and SGLang's own rows" if self.engines.get("sglang") else "aiter's stock and model rows"


def own_variables(directory: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables as they were before the directory's env.sh was sourced, if it has been."""
    environment = dict(environment)
    for files in (family.files for family in engine_families()):
        if Path(environment.get(files.variable) or os.devnull, YOURS).is_file():
            folder = files.own_folder({files.variable: environment.pop(files.variable)})
            environment |= {files.variable: folder} if folder else {}
    names = [op.table.variable for op in aiter_operations()]
    if not (ours := [name for name in names if guard.is_deployed_from(environment.get(name, ""), directory)]):
        return environment
    own = {
        name: value for name, value in jit.without_ours(environment).items() if name not in (*ours, dispatch.VARIABLE)
    }
    theirs = {name: _users_tables(name, directory, environment) for name in ours}
    return own | {name: tables.value for name, tables in theirs.items() if tables and tables.is_set}


def _users_tables(variable: str, directory: Path, environment: Mapping[str, str]) -> UsersTables | None:
    value = environment.get(variable)
    if value and not guard.is_deployed_from(value, directory):
        return UsersTables(":".join(str(path.absolute()) for path in guard.named_files(value)), is_set=True)
    if value == "":
        return None
    is_alone = bool(value) and Path(value or "").parent.name == guard.ALONE
    for record in (
        directory / DIRECTORY / guard.RECORD,
        *(folder / guard.RECORD for folder in Path(value or "").parents[:2]),
    ):
        with suppress(OSError, ValueError, KeyError, TypeError):
            remembered = json.loads(record.read_bytes())["tables"][variable]["yours"]
            return UsersTables(remembered, is_alone) if any(map(Path.is_file, guard.named_files(remembered))) else None
    return None


def _read(op: Operation, value: str) -> Table:
    """aiter passes over a missing file in a list, and keeps the faster of two rows there."""
    paths = guard.named_files(value)
    if len(paths) == 1:
        return open_table(paths[0], op)
    return Table(op.table, tuple(row for path in paths if path.exists() for row in open_table(path, op).rows)).fastest()
