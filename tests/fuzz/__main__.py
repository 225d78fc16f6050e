"""python -m tests.fuzz [TARGET ...] --count N --first S"""

import argparse
import gc
import sys
import time

from .campaign import TARGETS, fuzz


def main():
    parser = argparse.ArgumentParser(description="Feed the parsers damaged input.")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--count", type=int, default=1000, help="cases for each target")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}")
    gc.freeze()  # Or every full collection would walk the imported modules.
    failed = False
    for name in args.targets or TARGETS:
        began, failures = time.process_time(), 0
        for report in fuzz(name, range(args.first, args.first + args.count)):
            failed, failures = True, failures + 1
            print(report, flush=True)
        seconds = time.process_time() - began
        print(f"{name}: {args.count} cases, {failures} failed, {seconds:.0f} s of CPU", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
