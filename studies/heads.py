"""The figures and numbers of docs/heads.md.

python studies/heads.py
"""

from common import GPT2, LARGE, arguments, draw, kept, say, short

import interp as ip

CHECKED = [
    "previous_token",
    "duplicate_token",
    "induction",
    "name_copying",
    "capital",
    "language",
    "antonym",
    "past_tense",
]

if __name__ == "__main__":
    given, ranges = arguments(__doc__), []
    for name in (GPT2, "openai-community/gpt2-medium", LARGE):
        model = ip.load(name)
        folder = given.runs / short(model)
        roles = say(kept(folder / "roles.nc", ip.heads.roles, model))
        ranges.append(say(ip.heads.by_layer_range(roles, 4)))
        if name == GPT2:
            draw("heads_map", roles)
            draw("heads_dynamic", say(kept(folder / "dynamic.nc", ip.heads.dynamic_check, model)))
            present = [role for role in CHECKED if ip.heads.heads_with(roles, role)]
            checks = [
                kept(folder / f"ablation-{role}.nc", ip.heads.ablation_check, model, roles, role) for role in present
            ]
            draw("heads_ablation", *map(say, checks))
    draw("heads", *ranges)
