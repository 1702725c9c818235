"""Which question a comparison answers, and so which build each side gets."""

import os

from macbench.backends import registry
from macbench.base.errors import InputError
from macbench.core.plan import Target
from macbench.models import names
from macbench.models.stores import aliases
from macbench.models.stores import registry as stores


def settle(targets: list[Target], asked: str | None) -> str | None:
    """Give the sides their builds, and return the --weights mode that results."""
    formats = {backend: registry.spec(backend).weights for backend in {target.backend for target in targets}}
    sides = [target for target in targets if formats[target.backend]]
    one_source, all_ours = len({(target.model, target.quant) for target in sides}) == 1, len(sides) == len(targets)
    if asked == "same" and not (one_source and all_ours):
        raise InputError("--weights same needs one model and one --quant, on backends that macbench loads itself.")
    if not one_source or (not asked and len({formats[target.backend] for target in sides}) < 2):
        return asked
    name = sides[0].model or ""
    if len({formats[target.backend] for target in sides}) > 1 and not os.path.exists(name):
        name = aliases.standing_in_for(name) or name
    model, quant = stores.split_quant(name)
    quant, alias = sides[0].quant or quant, aliases.ALIASES.get(model.lower())
    published = bool(alias and alias.mlx and alias.gguf and not quant)
    only_published = bool(alias and alias.gguf and not alias.converts and "gguf" in formats.values())
    if asked == "same" and only_published:
        raise InputError(
            f"macbench cannot convert {sides[0].model}, so it cannot give both engines the same weights. "
            "Leave out --weights same, and each runs its published build."
        )
    shared = names.quant_for(quant or "Q8_0", "gguf")
    if shared == "Q4_K_M" and "K" not in (quant or "").upper():
        shared = "Q4_0"
    sharable = shared in (*names.SHARED_TYPES, "F16")
    mode = asked or ("same" if sharable and all_ours and not (published or only_published) else "native")
    if mode == "same" and not sharable:
        raise InputError(
            f"Both engines read only {', '.join(names.SHARED_TYPES)} exactly. Choose one, or --weights native."
        )
    native = None if published else quant or "4bit"
    if stores.format_of(model) != "gguf":
        for target in sides:
            target.model, target.quant = model, shared if mode == "same" else native
    return mode
