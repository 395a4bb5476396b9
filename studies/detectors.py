"""The tables and the figure of docs/detectors.md.

python studies/detectors.py facts.csv PopQA.tsv
"""

from common import SMALL, arguments, draw, kept, short

import interp as ip

if __name__ == "__main__":
    given, model, results = arguments(__doc__, "facts", "popqa"), ip.load(SMALL), []
    for path in (given.facts, given.popqa):
        folder = given.runs / short(model) / path.stem
        answers = ip.answer(model, path, folder=folder)
        results.append(kept(folder / "detectors.nc", ip.truth.compare_detectors, model, answers, folder=folder))
        print(f"\n{path.stem}: {answers.table['correct'].sum()} of {len(answers)} right")
        print(ip.truth.detector_table(results[-1]).round(3).to_string(), flush=True)
    draw("detectors", *results)
