"""Run a named set of experiments, then report. The same command again goes on where it stopped.

Any flag of train.py applies to every run of the set.
"""

import argparse
import shlex
import sys
from dataclasses import replace

from dropout import Scheme
from harness import console, devices, flags
from study.paper import EXPERIMENTS
from train import Settings
lazy from study import bench, demo, figures, report, results, runner

PROGRAM = "bash reproduce.sh" if __name__ == "__main__" else "densenet-reproduce"
NEXT = {
    "demo": f"Next: docs/lesson.md, or the same arms on a part of CIFAR-10:  {PROGRAM} quick",
    "quick": f"Such short runs do not test the paper's ranking. Next, on a GPU:  {PROGRAM} table1",
}


def jobs_of(args: argparse.Namespace) -> list[runner.Job]:
    """The set's runs with the flags applied. Equal runs become one."""
    runs, refusals = [], []
    for settings in EXPERIMENTS[args.name]:
        try:
            runs.append(flags.apply(args, settings))
        except ValueError as error:
            refusals.append(str(error))
    if not runs:
        raise ValueError(refusals[0])
    for refusal in dict.fromkeys(refusals):
        print(f"Leaving out {refusals.count(refusal)} of the runs: {refusal}", file=sys.stderr)
    return [
        runner.Job(replace(run, seed=run.seed + n), args.plain, args.data_dir, args.out)
        for n in range(args.seeds)
        for run in dict.fromkeys(runs)
    ]


def device_names(args: argparse.Namespace) -> list[str]:
    if args.gpus and args.device:
        raise ValueError("give either --gpus or --device")
    if args.gpus:
        return [str(devices.pick(f"cuda:{index.strip()}")) for index in args.gpus.split(",")]
    if args.name == "demo" and not args.device:
        return ["cpu"]  # a GPU would spend longer on compiling
    return [str(devices.pick(args.device))]


def reproduce(args: argparse.Namespace) -> None:
    if args.name is None:
        args.name = "all" if device_names(args)[0].startswith("cuda") else "demo"
        print(f"Running {args.name} (all on a CUDA GPU, and otherwise demo).\n", file=sys.stderr)
    jobs = jobs_of(args)
    if args.list:
        for job in jobs:
            print(shlex.join(job.command(args.device)))
        return
    if args.name == "demo":
        print(demo.mechanism())
    failed = runner.run_all(jobs, device_names(args))

    if finished := [job.folder for job in jobs if job not in failed]:
        runs = [run for run in report.write(args.out) if run.folder in finished]
        for setup in results.group(runs)[0]:
            print(f"\n{setup.title}. Errors in %:\n{report.score_tables(setup)}\n")
            if args.name == "demo":
                print(demo.explanation(setup))
        print(f"The report, with its curves: {args.out / 'report.md'}")
    if failed:
        names = [job.folder.name for job in failed]
        raise ValueError(f"{len(failed)} of {len(jobs)} runs failed: {', '.join(names)}")
    if args.name in NEXT:
        print(NEXT[args.name])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(PROGRAM, description=__doc__)
    add = parser.add_argument
    names = [*EXPERIMENTS, "report", "figures", "bench"]
    add("name", nargs="?", choices=names, help="default: all on a GPU, else demo")
    add("--list", action="store_true", help="print one train.py command per run, and run nothing")
    add("--seeds", type=int, default=1, help="run this many seeds, from --seed on (default: 1)")
    add("--gpus", help="keep each of these busy with one run, for example 0,1,2,3")
    add("--out", type=flags.path, default="runs", help="for the runs and report (default: runs)")
    add("--rounds", type=int, default=9, help="of bench (default: 9)")
    flags.add(parser, Settings)
    args = parser.parse_args(argv)

    with console.short_errors():
        flags.check_positive(args, "seeds", "rounds")
        if args.list and args.name in ("report", "figures", "bench"):
            raise ValueError(f"--list goes with a set of runs, and {args.name} is none")
        has_settings = flags.given(args, Settings) or flags.given(args, Scheme)
        if has_settings and args.name in ("report", "figures"):
            raise ValueError(f"{args.name} reads all runs in --out, and takes no settings")
        if args.name == "report":
            report.write(args.out)
            print(args.out / "report.md")
        elif args.name == "figures":
            figures.draw_all(args.out)
        elif args.name == "bench":
            bench.run(flags.apply(args, Settings()), args)
        else:
            reproduce(args)


if __name__ == "__main__":
    main()
