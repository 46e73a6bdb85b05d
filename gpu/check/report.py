"""The report, in Markdown. Each line is printed as soon as it is known, so a crash leaves all that came before it."""

from collections.abc import Iterable, Mapping

from .speeds import DeviceLimits, KernelTiming
from .suite import Finding


def print_setup(setup: Mapping[str, str]) -> None:
    _print("# actors-engine check\n")
    for name, value in setup.items():
        _print(f"- {name}: {value}")


def print_findings(upcoming: Iterable[Finding], promised: bool) -> list[Finding]:
    _print("\n## Results\n")
    _print_header("Kernel", "Reference", "RMS error", "Tolerance", "Worst value", "Same bits")
    unbroken = "yes" if promised else "not checked"
    findings = []
    for finding in upcoming:
        findings.append(finding)
        if not (comparison := finding.comparison):
            _print_row(finding.name, "**FAILED TO RUN**", "", "", "", "")
            continue
        agreement = "**WRONG**" if finding.wrong else "agrees"
        errors = (f"{error:.1e}" for error in (comparison.rms_error, comparison.tolerance, comparison.worst_error))
        bits = "**NO**" if finding.broken else unbroken
        _print_row(finding.name, agreement, *errors, bits)
    return findings


def print_verdict(findings: list[Finding], promised: bool) -> None:
    wrong = [f"- Wrong result from `{finding.name}`: {finding.wrong}." for finding in findings if finding.wrong]
    broken = [f"- Other bits from `{finding.name}`: {finding.broken}." for finding in findings if finding.broken]
    if wrong or broken:
        _print("\n**Failed.**\n")
        _print("\n".join(wrong + broken))
    elif promised:
        _print(f"\n**Passed.** All {len(findings)} checks agree with the reference and keep the same-bits promise.")
    else:
        _print(f"\n**Passed.** All {len(findings)} checks agree with the reference.")
        _print("With these options, results may depend on the batch, so that was not checked.")


def print_speeds(limits: DeviceLimits, timings: Iterable[KernelTiming]) -> None:
    _print("\n## Speeds\n")
    _print(f"- Memory bandwidth: {limits.bytes_per_second / 1e9:,.1f} GB/s")
    _print(f"- A large matmul in torch: {limits.flops_per_second / 1e12:,.3f} TFLOP/s\n")
    _print_header("Kernel", "Microseconds", "GB/s", "TFLOP/s", "Of the limit")
    for timing in timings:
        of_memory, of_matmul = timing.shares(limits)
        _print_row(
            timing.name,
            f"{timing.seconds * 1e6:,.1f}",
            f"{timing.bytes / timing.seconds / 1e9:,.1f}",
            f"{timing.flops / timing.seconds / 1e12:,.3f}",
            f"{of_memory:.0%} of bandwidth" if of_memory > of_matmul else f"{of_matmul:.0%} of matmul",
        )


def _print_header(*titles: str) -> None:
    _print_row(*titles)
    _print_row(*["---"] * len(titles))


def _print_row(*cells: str) -> None:
    _print(f"| {' | '.join(cells)} |")


def _print(text: str) -> None:
    print(text, flush=True)
