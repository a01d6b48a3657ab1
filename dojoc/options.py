"""The options of a compilation, as Python keywords."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dojoc.recipes import Recipe, plain_recipe
from dojoc.schedules import SCHEDULES
from dojort.errors import OptionError
from dojort.machine.load import load_machine, using_devices
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.messages import field_faults, suggestion

Count = Annotated[int, Field(ge=1)]
Length = Annotated[int, Field(ge=0)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Beta = Annotated[float, Field(ge=0, lt=1)]

OPTIMIZER_SETTINGS = ("lr", "momentum", "weight_decay", "betas", "eps")


def _numbers(given: Any) -> Any:
    """As plain Python, which can be compared and written as JSON."""
    if (array := np.asarray(given)).dtype.kind not in "biuf":
        raise ValueError(f"{given!r} is not a number, true, false or a list of them")
    return array.tolist()


class Options(BaseModel):
    model_config = ConfigDict(frozen=True)

    target: str | Path = "dojo-d1"
    overrides: dict[str, Any] = {}
    slice: Annotated[tuple[Count, ...], Field(min_length=2, max_length=3)] | None = None
    devices: Count | None = None
    dims: dict[str, Length] = {}
    shapes: dict[str, tuple[Length, ...]] = {}
    constants: dict[str, Annotated[Any, BeforeValidator(_numbers)]] = {}
    precision: Literal["fp32", "bf16", "fp16", "cfp8", "fp8"] | None = None
    weight_format: Literal["int8", "fp8", "int4"] | None = None
    cache_format: Literal["int8", "fp8"] | None = None
    weights: bool = True
    expert_load: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.0
    train: Literal["sgd", "adamw"] | None = None
    lr: NotNegative | None = None
    momentum: NotNegative | None = None
    weight_decay: NotNegative | None = None
    betas: tuple[Beta, Beta] | None = None
    eps: NotNegative | None = None
    max_grad_norm: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    loss: Literal["cross-entropy", "mse"] | None = None
    class_axis: int | None = None
    steps: Annotated[int, Field(ge=1, le=10**18)] | None = None
    strategy: Literal["auto", "data", "tensor", "greedy"] = "auto"
    replicas: Count | None = None
    stages: Count | None = None
    microbatches: Count | None = None
    recompute: Literal["auto", "none", "all"] = "auto"
    interleave: Count | None = None
    schedule: Literal["auto", *SCHEDULES] = "auto"  # type: ignore[valid-type]
    shard_state: Literal["auto", "none", "optimizer", "all"] = "auto"
    attention: Literal["auto", "blockwise", "materialized"] = "auto"
    mapping: Literal["auto", "spatial", "temporal"] = "auto"
    plan: Path | dict[str, Any] | None = None
    time_limit: Annotated[float, Field(gt=0, le=1e5)] = 30.0
    dump_ir: Path | None = None

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """None stands for the default."""
        for name in keywords:
            if name not in cls.model_fields:
                raise OptionError(f"there is no compile option {name!r}{suggestion(name, cls.model_fields)}")
        try:
            return cls(**{name: value for name, value in keywords.items() if value is not None})
        except ValidationError as error:
            raise OptionError(field_faults(error)) from None

    def machine(self) -> Machine | Rdu:
        overrides = self.overrides | ({"system.slice": self.slice} if self.slice else {})
        machine = load_machine(self.target, overrides)
        if self.devices is None:
            return machine
        changes = using_devices(machine, self.devices)
        if changes.keys() & overrides.keys():
            raise OptionError(f"--devices sets {', '.join(changes)}, which is given too. Leave out one of the two")
        return load_machine(self.target, overrides | changes)

    @property
    def timed_load(self) -> float | None:
        """The experts' load to time. None if values are computed, which must be right at any load."""
        if self.weights and self.expert_load != 1:
            raise OptionError("--expert-load is for timing without values: add --no-weights, or leave it out")
        return None if self.weights else self.expert_load

    def recipe(self) -> Recipe:
        assert self.train
        return plain_recipe(self.train, **self.model_dump(include={*OPTIMIZER_SETTINGS, "max_grad_norm"}))

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        for name in (*OPTIMIZER_SETTINGS, "max_grad_norm", "loss"):
            if getattr(self, name) is not None and not self.train:
                raise ValueError(f"--{name.replace('_', '-')} applies to training only; add --train sgd or adamw")
        if self.shard_state == "optimizer" and not self.train:
            raise ValueError("--shard-state optimizer applies to training only; add --train, or use --shard-state all")
        if self.class_axis is not None and self.loss != "cross-entropy":
            raise ValueError("--class-axis applies only to --loss cross-entropy")
        return self
