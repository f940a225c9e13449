"""scikit-learn's protocol for settings. Its own base class takes most of a second to import."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Self


@dataclass(frozen=True)
class Params:
    """Lets `sklearn.base.clone` copy a dataclass. A nested setting is named as in `learner__alpha`."""

    def get_params(self, deep: bool = True) -> dict[str, object]:
        params = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, value in list(params.items()):
            if deep and hasattr(value, "get_params"):
                params |= {f"{name}__{inner}": setting for inner, setting in value.get_params().items()}
        return params

    def set_params(self, **params: object) -> Self:
        direct = {name: value for name, value in params.items() if "__" not in name}
        vars(self).update(vars(replace(self, **direct)))  # The copy checks them.
        for name in params.keys() - direct.keys():
            outer, _, inner = name.partition("__")
            getattr(self, outer).set_params(**{inner: params[name]})
        return self
