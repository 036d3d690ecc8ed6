"""The simulator's command line."""

import argparse
import io
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import repeat

from simulator.mutants import MUTANTS
from simulator.simulation import Simulation
from simulator.surgery import Stale, compiled, edited
from simulator.themes import seeds_of

_TAIL = 60
# A search ends at the first seed that catches its mutant. So many, that no change makes one miss by chance.
_SEEDS_TO_TRY = 500
_SEEDS_FOR_COVERED = 10


def _seeds(text):
    first, colon, end = text.partition(":")
    if not (seeds := range(int(first), int(end) if colon else int(first) + 1)) or seeds[0] < 0:
        raise argparse.ArgumentTypeError("give a seed from 0, or FIRST:END with END above FIRST")
    return seeds


def _parser():
    parser = argparse.ArgumentParser("python tests/simulator", description="See docs/verification.md.")
    commands = parser.add_subparsers(required=True)
    run = commands.add_parser("run", help="simulate seeds, and report each that breaks an invariant")
    run.add_argument("seeds", type=_seeds, help="SEED, or FIRST:END")
    run.add_argument("--without", choices=MUTANTS, metavar="MUTANT", help="with this mutant's rule removed")
    run.add_argument("--history", action="store_true", help="print all of each history")
    run.set_defaults(command=_run)
    mutants = commands.add_parser("mutants", help="remove each rule in turn, and expect a breach")
    mutants.add_argument("--only", choices=MUTANTS, metavar="MUTANT", action="append")
    mutants.add_argument("--seeds", type=int, default=_SEEDS_TO_TRY, help="the most to try for each")
    mutants.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many to try at once")
    mutants.set_defaults(command=_mutants)
    return parser


def main():
    options = _parser().parse_args()
    try:
        return options.command(options)
    except Stale as error:
        print(error)
        return 2


def _report(simulation, without=None):
    invariant, text = simulation.breach
    again = f"python tests/simulator run {simulation.seed} --history" + f" --without {without}" * bool(
        without
    )
    print(*list(simulation.lines())[-_TAIL:], sep="\n")
    print(f"Seed {simulation.seed} ({simulation.theme.name}) breaks {invariant}: {text}\nAgain: {again}\n")


def _run(options):
    tally, failed, seconds = Counter(), [], 0.0
    with edited(MUTANTS[options.without].edits if options.without else ()):
        for seed in options.seeds:
            simulation = Simulation(seed).run()
            tally += simulation.tally()
            seconds += simulation.kernel.now
            if options.history:
                print(*simulation.lines(), sep="\n")
            if simulation.breach:
                failed.append(seed)
                _report(simulation, options.without)
            print(f"seed {seed}: history {simulation.digest()}", flush=True)
    for kind in sorted({name.split()[0] for name in tally}):
        counts = [
            f"{name.partition(' ')[2]} {n}" for name, n in sorted(tally.items()) if name.startswith(kind)
        ]
        print(f"{kind}s: {', '.join(counts)}")
    print(f"{len(options.seeds)} seeds, {seconds:.0f} virtual s, {time.process_time():.0f} CPU s.", end=" ")
    print(f"These break an invariant: {failed}" if failed else "All hold.")
    return int(bool(failed))


def _mutants(options):
    names = options.only or list(MUTANTS)
    # Before the first seed, so that nobody waits minutes to hear of a stale one.
    for name in names:
        compiled(MUTANTS[name].edits)
    wrong = []
    with ProcessPoolExecutor(min(options.jobs, len(names))) as pool:
        for name, (right, text) in zip(names, pool.map(_try, names, repeat(options.seeds)), strict=True):
            print(text, end="", flush=True)
            wrong += [] if right else [name]
    print(f"Not as expected: {', '.join(wrong)}" if wrong else f"All {len(names)} are as expected.")
    return int(bool(wrong))


def _try(name, seeds):
    with redirect_stdout(io.StringIO()) as text:
        return _verdict(name, MUTANTS[name], seeds), text.getvalue()


def _hunt(mutant, seeds):
    """The first simulation that fails as expected or crashes, and the breaches that came before it."""
    others = []
    with edited(mutant.edits):
        for seed in seeds_of(mutant.theme, _SEEDS_FOR_COVERED if mutant.covered else seeds):
            if breach := (simulation := Simulation(seed).run()).breach:
                if mutant.covered or breach[0] in (*mutant.breaks, "crash"):
                    return simulation, others
                others.append(f"seed {seed} breaks {breach[0]}")
    return None, others


def _verdict(name, mutant, seeds):
    found, others = _hunt(mutant, seeds)
    if found is None:
        word = f"covered. {mutant.covered}" if mutant.covered else f"NOT CAUGHT by {mutant.breaks}."
        print(f"{name}: {word}", *others[:5])
        return bool(mutant.covered)
    # A mutant that merely crashes, or a seed that fails anyway, proves nothing about the rule.
    if mutant.covered or found.breach[0] == "crash":
        _report(found, name)
        return False
    if (control := Simulation(found.seed).run()).breach:
        _report(control)
        return False
    print(f"{name}: seed {found.seed} breaks {found.breach[0]}: {found.breach[1][:150]}")
    return True
