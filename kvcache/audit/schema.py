"""The events of the audit log, and their fields. `docs/audit.md` gives their meanings."""

SCHEMA = 1  # raise it when a field goes or changes its meaning, and teach the reader both

EVENTS = {
    "start": ("version", "mode", "hardware", "asked"),
    "decline": ("what", "reason", "remedy"),
    "settings": ("route", "effective", "batch", "dtype", "least_vram"),
    "probe": ("kind", "subject", "fixed_ms", "gb_per_s", "reason", "points"),
    "plan": ("trigger", "selector", "situation", "plan"),
    "spill": ("layer", "tokens", "pages", "bytes"),
    "cut": ("tokens", "removed", "inexact"),
    "graph": ("tokens", "step_tokens"),
    "memory": ("tokens", "vram", "host", "dense"),
    "timing": ("layers", "tokens", "tactic", "predicted_ms", "measured_ms", "samples"),
    "refine": ("tokens", "queries", "share_read", "exact_mass"),
    "op_timing": ("layer", "tokens", "calls", "ms"),
    "close": ("tokens",),
}
