"""The user's recipe: a Python file that defines the model, and how its records are used."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edge_agent.errors import BadInput
from edge_agent.readers.text import read_text
from edge_agent.training.gpu.placing import raise_if_machine_fault

_MODULE = "edge_agent_recipe"
_LONGEST = 10_000_000


class Recipe:
    """`stored` is the source and the path that it was installed from."""

    def __init__(self, stored: Mapping[str, str]) -> None:
        self.stored = dict(stored)
        self.origin = stored["origin"]
        spec = ModuleSpec(_MODULE, SourceFileLoader(_MODULE, self.origin))
        module = sys.modules[_MODULE] = module_from_spec(spec)
        module.__file__ = self.origin
        # Last on the path, so that a file beside the recipe cannot shadow a library.
        if (folder := str(Path(self.origin).parent)) not in sys.path:
            sys.path.append(folder)
        with self.blamed("cannot be loaded"):
            exec(compile(stored["source"], self.origin, "exec"), module.__dict__)
        self._module = module
        if self._function("build_model") is None:
            raise BadInput(f"the recipe {self.origin} must define build_model()")
        self.classes = self._names("CLASSES")
        self.columns = self._names("COLUMNS")
        self.label: str | None = getattr(module, "LABEL", None)
        if not isinstance(self.label, str | None):
            raise BadInput(f"LABEL in the recipe {self.origin} must be a column's name")
        self.own_loss = self._function("loss")
        self.metric = self._function("metric")
        self.prepare = self._function("prepare")
        self.read = self._function("read")

    @classmethod
    def from_file(cls, path: Path) -> Recipe:
        return cls({"source": read_text(path, _LONGEST), "origin": str(path.absolute())})

    def build(self, seed: int = 0) -> nn.Module:
        # Seeded, so that anything random outside the state dict is the same on every node.
        with self.blamed("failed in build_model()"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)  # not the GPU's, which dropout goes on to use
            model = self._module.build_model()
        if not isinstance(model, nn.Module):
            raise BadInput(f"build_model() returned {type(model).__name__}, not a torch.nn.Module")
        return model

    def loss(self, output: Any, target: Tensor) -> Tensor:
        if self.own_loss is not None:
            losses: Tensor = self.own_loss(output, target)
            return losses
        return nn.functional.cross_entropy(output, target, reduction="none")

    @contextmanager
    def blamed(self, failure: str) -> Iterator[None]:
        """Turn an error in the user's code into one line that names where it happened."""
        try:
            yield
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            raise_if_machine_fault(error)
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code.co_filename == self.origin]
            where = f", line {lines[-1]}," if lines else ""
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            raise BadInput(f"the recipe {self.origin}{where} {failure}: {cause}") from None

    def _function(self, name: str) -> Callable[..., Any] | None:
        function = getattr(self._module, name, None)
        if function is not None and not callable(function):
            raise BadInput(f"`{name}` in the recipe {self.origin} must be a function")
        return function

    def _names(self, constant: str) -> list[str] | None:
        value = getattr(self._module, constant, None)
        if value is None:
            return None
        if isinstance(value, str | set | frozenset) or not hasattr(value, "__iter__"):
            raise BadInput(f"{constant} in the recipe {self.origin} must be a list of names")
        names = [str(name) for name in value]
        if len(set(names)) < len(names) or not names:
            raise BadInput(f"{constant} in the recipe {self.origin} is empty or repeats a name")
        return names
