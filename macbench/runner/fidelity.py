"""How far apart the builds of a comparison are, measured outside the timed trials."""

import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from macbench.backends import registry
from macbench.base.errors import MacbenchError
from macbench.core import codes
from macbench.core.records import Divergence, FidelityRecord, Machine
from macbench.runner.provision import Provision, too_large
from macbench.runner.rig import Rig
from macbench.runner.visit import LONG_PATIENCE_S
from macbench.runner.worker.commands import Predict


class Predictions:
    """One build's scores for each position of the fixed text. They stay on disk, and are read a row at a time."""

    def __init__(self, path: Path) -> None:
        self.ids = np.load(f"{path}.ids.npy").tolist()
        self._path, self._width = path, path.stat().st_size // 4 // (len(self.ids) - 1)

    def row(self, position: int, width: int | None = None) -> NDArray[np.float64]:
        logits = np.fromfile(self._path, np.float32, width or self._width, offset=4 * self._width * position)
        # A broken build can give NaN, which must read as far away rather than as no figure.
        return np.asarray(log_softmax(np.nan_to_num(logits.astype(np.float64), posinf=1e4, neginf=-1e4)))

    def nll(self) -> list[float]:
        return [-float(self.row(position)[token]) for position, token in enumerate(self.ids[1:])]

    def divergence_of(self, other: "Predictions") -> Divergence:
        # Engines may pad the vocabulary differently.
        result, width = Divergence([], []), min(self._width, other._width)
        for position in range(len(self.ids) - 1):
            ours, theirs = self.row(position, width), other.row(position, width)
            result.kl.append(max(float(np.exp(ours) @ (ours - theirs)), 0.0))
            result.same_top.append(bool(ours.argmax() == theirs.argmax()))
        return result


def _stand_alone(provision: Provision, machine: Machine) -> Provision | None:
    """The unquantized source of a side, to be run in process, if it is at hand and fits."""
    original = provision.original
    if not original or original.quantized or original.sha256 == (provision.weights and provision.weights.sha256):
        return None
    if too_large("", original.size_bytes * (1 if machine.metal else 3), machine):
        return None
    return _in_process(replace(provision, weights=original))


def _in_process(provision: Provision) -> Provision:
    """A server does not show its predictions, so its weights are run by the same engine in process."""
    assert provision.weights
    spec = registry.engine_for(provision.weights.format)
    return replace(
        provision, target=msgspec.structs.replace(provision.target, backend=spec.name), spec=spec, draft=None
    )


def measure(rig: Rig) -> FidelityRecord:
    record, sides, machine = FidelityRecord(), rig.supplies.provisions, rig.supplies.machine
    with tempfile.TemporaryDirectory(prefix="macbench-") as folder:

        def predict(provision: Provision, name: str) -> Predictions | None:
            path = Path(folder) / f"{len(list(Path(folder).iterdir()))}"
            rig.progress.say(f"Measuring the quality of {name}")
            try:
                rig.arrive(provision).call(Predict(str(path), rig.plan.quality_tokens), LONG_PATIENCE_S)
            except MacbenchError as error:
                record.findings.append(
                    codes.QUALITY_UNKNOWN.of(f"The quality of {name} could not be measured. {error}")
                )
                return None
            finally:
                rig.leave()
            return Predictions(path)

        loadable = {index: side for index, side in sides.items() if side.weights}
        whole = next(filter(None, (_stand_alone(side, machine) for side in loadable.values())), None)
        source = predict(whole, "the unquantized source") if whole else None
        record.source_nll = source.nll() if source else None
        first = None
        for index, side in loadable.items():
            if not (own := predict(_in_process(side), side.target.label)):
                continue
            first = own if index == 0 else first
            record.nll[index] = own.nll()
            from_whole = whole and whole.weights and side.original and side.original.sha256 == whole.weights.sha256
            if source and from_whole and source.ids == own.ids:
                record.from_source[index] = source.divergence_of(own)
            if first and index and first.ids == own.ids:
                record.from_first[index] = first.divergence_of(own)
            elif first and index:
                record.other_vocabulary.append(index)
    return record
