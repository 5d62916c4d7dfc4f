"""`kvcache.plan`: finds the machine and the model, drafts the cache, probes, and reports."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from kvcache import files
from kvcache.audit import opening
from kvcache.audit.writer import Log
from kvcache.blueprint import Blueprint
from kvcache.dryrun import drafts, fit
from kvcache.dryrun.forecast import Forecast
from kvcache.dryrun.machine import Device, Machine
from kvcache.dryrun.model import Model
from kvcache.dryrun.report import Report
from kvcache.errors import CapacityError, SettingsError
from kvcache.geometry import DTYPES, checked_dtype
from kvcache.settings import Settings
from kvcache.sizes import parse_budget, parse_tokens, whole
from kvcache.spec import dtype_name

File = str | os.PathLike[str]

_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}
_LARGEST_BATCH = 1 << 20
_LEAST_WEIGHTS = 1000


def plan(
    model: Any,
    context: int | str | None = None,
    *,
    batch: int = 1,
    dtype: torch.dtype | str = "auto",
    device: Device = None,
    weights: int | str = "auto",
    probes: File | None = None,
    save_probes: File | None = None,
    probe_all: bool = False,
    **settings: Any,
) -> Report:
    """What a cache with these settings would take and cost at `context` tokens a row. See `docs/planning.md`.

    `model` is a hub name, a folder, a config file, a transformers config, or a dict of `KVCache`'s geometry keywords.
    A cache that does not fit is an answer, not an error.
    """
    asked, tokens = Settings.parse(**settings), None if context is None else parse_tokens("context", context)
    batch = whole("batch", batch, least=1, most=_LARGEST_BATCH)
    files.check_apart("audit", asked.audit, model, probes, save_probes)
    machine = Machine.find(device, None if probes is None else files.expanded(probes))
    found = find_model(model, dtype, machine)
    if (total := parse_budget("weights", weights)) is not None:
        if 0 < total < _LEAST_WEIGHTS:
            raise SettingsError(f"weights={weights!r} is {total} bytes. Add a unit, as in '15GiB'.")
        found = replace(found, weights=total)
    if (tokens := tokens or found.trained_length) is None:
        raise SettingsError("Give a context, such as 128k: this model has no trained length to stand in for one.")
    found.geometry.specs(asked)  # a bad geometry fails before the log is touched

    log = None if asked.audit is None else Log(asked.audit)
    if log:
        opening.log_start(log, "plan", machine.hardware, asked)
    main = drafts.draft(found, machine, asked, batch, log)
    report = _report(found, machine, main, tokens, probe_all)
    if log:
        _log_report(log, report)
    if save_probes is not None:
        machine.save(files.expanded(save_probes), report.measured)
    return report


def _dtype(dtype: Any) -> torch.dtype | None:
    return None if dtype in ("auto", None) else checked_dtype(_DTYPES.get(str(dtype), dtype))


def find_model(source: Any, asked_dtype: torch.dtype | str, machine: Machine) -> Model:
    dtype = _dtype(asked_dtype)
    if isinstance(source, Mapping):
        return Model.plain(source, dtype)
    from kvcache.hf import sizing  # transformers is optional

    if dtype is None and machine.hardware.get("slow_in_16_bits"):
        dtype = torch.float32
    return sizing.describe(source, dtype)


def _report(model: Model, machine: Machine, main: Blueprint, tokens: int, probe_all: bool) -> Report:
    def forecast(blueprint: Blueprint, measure: bool) -> Forecast:
        return Forecast(blueprint, machine, model.weights or 0, tuple(machine.probes(blueprint, measure)))

    # Each format that is measured has a kernel to compile.
    others = drafts.alternatives(model, machine, main)
    compared = (forecast(other, probe_all or other.settings.k == drafts.baseline(model.dtype)) for other in others)
    own, refining, offer = forecast(main, measure=True), drafts.refining(model, machine, main), None
    if refining and own.at(tokens).spilled:
        sized = forecast(refining, measure=False)
        if not sized.at(tokens).spilled and fit.judge(sized, tokens).fits is not False:
            offer = forecast(refining, measure=True)
    return Report(model, tokens, own, tuple(compared), offer)


def _log_report(log: Log, report: Report) -> None:
    opening.log_settings(log, report.forecast.blueprint)
    if report.fits is False:
        reason, _, remedy = report.verdict.reason.removesuffix(".").partition(". ")
        log.shortage(CapacityError(reason, remedy))
    log.plan("dry run", report.outcome.situation, report.outcome.plan)
    log.write("memory", tokens=report.context, **report.memory._asdict())
