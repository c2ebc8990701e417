"""Runs all the doctor's checks, and prints what each of them found."""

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
MIN_TEXT_WIDTH = 40


def examine_machine(config: BuildConfig, stride: int, store: str | None) -> bool:
    """Checks the machine and the config's teachers, and says whether there was no problem.

    The teachers are tried on the frames of `store`, or on a drawn scene if there is none.
    """
    check_names(config)
    frames = numerics.trial_frames(store)
    report = _Report()

    driver_works = report.check("driver", machine.driver)
    gpus = gpu_count() if driver_works else 0
    device = choose_device("cuda" if gpus else "cpu")
    compiles = False
    if config.compile:
        compiles = report.check("compiler", machine.compiler, device)
    for index in range(gpus):
        report.check(f"memory of GPU {index}", machine.gpu_memory, index)
    report.check("host memory", machine.host_memory, gpus)
    report.check("shared memory", machine.shared_memory, gpus)
    report.check("cores for each GPU", machine.cores, gpus, stride)

    for name in dict.fromkeys(config.teachers):
        if report.check(f"{name} weights", numerics.weights, name, config.weights):
            speed = Speed.best_for(device, compiles)
            report.check(f"{name} features", numerics.features, name, config.weights, frames, device, speed)
        else:
            report.add(f"{name} features", Finding("skipped", "It needs the weights."))
    report.check("attention gradients", numerics.attention_gradients, device)

    problems = report.verdicts["problem"]
    warnings = report.verdicts["warning"]
    print(f"\n{_counted(problems, 'problem')} and {_counted(warnings, 'warning')}.")
    return problems == 0


class _Report:
    """Prints each finding as it comes. A check that fails does not stop the others."""

    def __init__(self) -> None:
        self.verdicts: Counter[str] = Counter()

    def check[**P](self, name: str, check: Callable[P, Finding], *arguments: P.args, **options: P.kwargs) -> bool:
        """Runs a check, prints its finding, and says whether the thing that it checked can be used."""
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
        """Counts a finding and prints it, wrapped to the terminal's width."""
        self.verdicts[finding.verdict] += 1
        label = f"{finding.verdict:8} {name:{NAME_WIDTH}} "
        terminal_width = shutil.get_terminal_size(fallback=(120, 0)).columns
        text = textwrap.fill(
            finding.text,
            width=max(terminal_width, len(label) + MIN_TEXT_WIDTH),
            initial_indent=label,
            subsequent_indent=" " * len(label),
            break_long_words=False,
            break_on_hyphens=False,
        )
        print(text, flush=True)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
