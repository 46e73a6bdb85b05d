"""Measures start-up time, resident memory with a full KV cache, and how time grows with the size of a job."""

import argparse
import os
import tempfile

import psutil
from limits import CpuLimits
from load import Workload, seconds_for
from servers import engine_command, running, seconds_to_start

POOL = 40960  # tokens
JOBS = {
    "A prompt of 800 tokens": Workload(1, 1, 0, 800, 1),
    "A prompt of 8,000": Workload(1, 1, 0, 8000, 1),
    "16 streams of 8 in, 32 out": Workload(16, 16, 0, 8, 32),
    "160 streams": Workload(160, 160, 0, 8, 32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    def command(port: int) -> list[str]:
        return engine_command(model, port, f"--kv_cache_max_tokens={POOL}")

    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        os.environ["XDG_CACHE_HOME"] = cache  # so that the first start compiles
        print(f"First start: {seconds_to_start(command):.1f} s")
        print(f"Later starts: {', '.join(f'{seconds_to_start(command):.1f}' for _ in range(5))} s")
        with running(command) as port:
            limits = CpuLimits(model)
            timings = {}
            for name, work in JOBS.items():
                limits.measure()
                seconds = seconds_for(work, port)
                print(f"{name}: {seconds:.1f} s", flush=True)
                timings[name] = work, seconds
            print(limits.report(timings))
            seconds_for(Workload(POOL // 32, 64, 0, 1, 2), port)  # each leaves a block of its own in the cache
            resident = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
            print(f"Resident with a full pool: {resident / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
