"""The figures and numbers of docs/neurons.md. The questions need the columns `subject` and `relation`.

python studies/neurons.py facts.csv
"""

from common import LARGE, SMALL, arguments, draw, kept, say, short

import interp as ip


def between_relations(activations, table):
    rows = table.groupby("relation").indices
    return ip.truth.transfer(
        {name: activations.isel(example=index) for name, index in rows.items()},
        {name: table["correct"][index] for name, index in rows.items()},
        groups={name: table["subject"][index] for name, index in rows.items()},
    )


if __name__ == "__main__":
    given, separations, transfers = arguments(__doc__, "questions"), [], []
    for name in (SMALL, LARGE):
        model = ip.load(name)
        folder = given.runs / short(model) / given.questions.stem
        answers = ip.answer(model, given.questions, folder=folder)
        table, activations = answers.table, ip.capture(model, answers, "neuron", at="answer", folder=folder)
        print(table.groupby("relation")["correct"].agg(["sum", "size"]))
        separations.append(say(ip.truth.separation(activations, table["correct"], groups=table["subject"])))
        transfers.append(say(between_relations(activations, table)))
        if name == SMALL:
            draw("neurons_causal", say(kept(folder / "causal.nc", ip.truth.intervene, model, answers, separations[0])))
    draw("neurons", *separations)
    draw("neurons_layers", *separations, view="layers")
    draw("neurons_transfer", *transfers)
