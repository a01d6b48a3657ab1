from dataclasses import replace

from dojort.mesh.instructions import Exchange, Repeat


def without(code, *actions):
    """The program with no such exchanges."""

    def kept(statements):
        found = (each for each in statements if not (isinstance(each, Exchange) and each.action in actions))
        return tuple(replace(each, body=kept(each.body)) if isinstance(each, Repeat) else each for each in found)

    return replace(code, stages=tuple(replace(each, sections=tuple(map(kept, each.sections))) for each in code.stages))


def exchanges(code, *actions):
    return [each for stage in code.stages for own in stage.exchanges for each in own if each.action in actions]
