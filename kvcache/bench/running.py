"""A run: the machine, its ceilings, and then each case."""

from kvcache.bench.case import Case
from kvcache.bench.results import LINK, NOT_RUN, RAM, VRAM, Remark, Report
from kvcache.bench.worker import Worker
from kvcache.errors import KVCacheError

_JOBS = "kvcache.bench.jobs"
CEILINGS = "ceilings"  # the group of any remark on one


def begin(worker: Worker, device: str | None) -> Report:
    (machine,) = worker.run(f"{_JOBS}:machine", device)
    if isinstance(machine, Remark):
        raise KVCacheError(machine.text)
    report = Report(machine)
    for name in (VRAM, LINK) if report.on_gpu else (RAM,):
        for found in worker.run(f"{_JOBS}:ceiling", machine["device"], name):
            if isinstance(found, Remark):
                report.add(CEILINGS, name, found)
            else:
                report.ceilings[name] = found
    return report


def measure(worker: Worker, report: Report, group: str, case: Case) -> None:
    if case.needs_gpu and not report.on_gpu:
        report.add(group, str(case), Remark(NOT_RUN, "It needs a GPU."))
        return
    if case.alone:
        worker.close()
    for found in worker.run(f"{_JOBS}:measure", report.machine["device"], case):
        report.add(group, str(case), found)
    if case.alone:
        worker.close()
