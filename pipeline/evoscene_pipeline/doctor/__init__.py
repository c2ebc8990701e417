"""`evoscene-pipeline doctor`: finds in minutes what would otherwise end or spoil a long build or run."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Callable

import torch

from evoscene_pipeline.config.build import BuildConfig
from evoscene_pipeline.doctor import machine, numerics
from evoscene_pipeline.doctor.finding import Finding
from evoscene_pipeline.plan.teachers import check_names
from evoscene_schemas.devices import choose_device, gpu_count
from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_teachers import Speed

NAME_WIDTH = 24


class _Report:
    """Prints each finding as it comes. A check that fails does not stop the others."""

    def __init__(self) -> None:
        self.verdicts: Counter[str] = Counter()

    def check[**P](self, name: str, check: Callable[P, Finding], *arguments: P.args, **options: P.kwargs) -> bool:
        """Whether what it checked can be used."""
        try:
            finding = check(*arguments, **options)
        except EvoSceneError as error:
            finding = Finding("problem", str(error))
        except torch.OutOfMemoryError:
            finding = Finding("problem", "The GPU ran out of memory. Stop other processes that use it.")
        except (RuntimeError, OSError) as error:
            finding = Finding("problem", f"It failed: {first_line(error)}. A build or a run would fail the same way.")
        self.add(name, finding)
        return finding.verdict != "problem"

    def add(self, name: str, finding: Finding) -> None:
        self.verdicts[finding.verdict] += 1
        label = f"{finding.verdict:8} {name:{NAME_WIDTH}} "
        width = max(shutil.get_terminal_size((120, 0)).columns, len(label) + 40)
        wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
        print(wrapper.fill(finding.text), flush=True)


def examine_machine(request: BuildConfig, stride: int, store: str | None) -> bool:
    """Whether it found no problem."""
    check_names(request)
    frames, report = numerics.trial_frames(store), _Report()
    gpus = gpu_count() if report.check("driver", machine.driver) else 0
    device = choose_device("cuda" if gpus else "cpu")
    compiles = request.compile and report.check("compiler", machine.compiler, device)
    for index in range(gpus):
        report.check(f"memory of GPU {index}", machine.gpu_memory, index)
    report.check("host memory", machine.host_memory, gpus)
    report.check("shared memory", machine.shared_memory, gpus)
    report.check("cores for each GPU", machine.cores, gpus, stride)
    for name in dict.fromkeys(request.teachers):
        if report.check(f"{name} weights", numerics.weights, name, request.weights):
            speed = Speed.best_for(device, compiles)
            report.check(f"{name} features", numerics.features, name, request.weights, frames, device, speed)
        else:
            report.add(f"{name} features", Finding("skipped", "It needs the weights."))
    report.check("attention gradients", numerics.attention_gradients, device)
    problems, warnings = report.verdicts["problem"], report.verdicts["warning"]
    print(f"\n{problems} problem{'s' * (problems != 1)} and {warnings} warning{'s' * (warnings != 1)}.")
    return not problems
