"""Random changes to JSON values."""

import copy

from fxquant.config.fields import containers

ODD_VALUES = [None, True, 0, 1, -1, 2, 3, 16, 17, 64, 2**31, -(2**63), 2**70, 0.5, "", "x", [], [0], [[]], {}]
ODD_VALUES += [
    {"node": 0},
    {"node": 9},
    {"node": -1},
    {"torch": "uint8"},
    {"torch": "float64"},
    {"float": "nan"},
]
ODD_VALUES += [
    "int8",
    "uint4 scope=group axes=0 group_size=3",
    "int4 scope=group axes=1 group_size=0",
    "fp4 scope=x",
]


def mutate(value, chance):
    """Changes one place in a JSON value."""
    place = chance.choice([item for level in containers(value) for item in level if item])
    key = chance.choice(list(place) if isinstance(place, dict) else range(len(place)))
    old, way = place[key], chance.random()
    if way < 0.15:
        del place[key]
    elif way < 0.7 and type(old) is int:
        place[key] = chance.choice([old + 1, old - 1, old - 2, old * 2, old // 2, -old])
    else:
        place[key] = copy.deepcopy(chance.choice(ODD_VALUES))
