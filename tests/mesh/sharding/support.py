import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.analysis.profile import Profile
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.op_table import OpTable
from dojoc.mesh.sharding.rates import Rates


def estimates_of(op, machine, mesh, counts):
    alone = OpClass(Profile(op), (), False, 0, 1, [op])
    return Estimates.of(OpTable([alone]), Rates(machine, mesh), {alone: counts})


def fetch_seconds(estimates, operand, layout):
    return estimates.paired_seconds(np.array([operand]), [layout], np.array([0]), False)
