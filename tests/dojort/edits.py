"""Edits the JSON within a `.dojo` file, leaving it well-formed."""

import json
import zlib
from copy import deepcopy
from functools import reduce
from operator import getitem

import numpy as np
from safetensors.numpy import load_file, save_file


def _key(entries):
    return "rdu" if "rdu" in entries else "code"


def read_code(path):
    entries = load_file(path)
    return json.loads(zlib.decompress(entries[_key(entries)]))


def write_code(source, code, path):
    entries = load_file(source)
    entries[_key(entries)] = np.frombuffer(zlib.compress(json.dumps(code).encode(), 1), np.uint8)
    save_file(entries, path, {"dojo": "1"})
    return path


def with_value(code, keys, value):
    code = deepcopy(code)
    reduce(getitem, keys[:-1], code)[keys[-1]] = value
    return code


def edits(node, keys=()):
    """(keys, value) for each small change to each field."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from edits(child, (*keys, key))
    if keys:
        yield from ((keys, value) for value in _others(node) if value != node)


def _others(node):
    match node:
        case bool():
            return [not node]
        case int():
            return [-1, 0, node + 1, 10**9, 10**30]
        case float():
            return [-1.0, 0.0, 1e308, float("nan")]
        case str():
            return ["other", {"sram": "dram", "dram": "sram", "x": "y", "float32": "int8", "add": "dot"}.get(node, "")]
        case list():
            return [[], node[1:], node + node[-1:], node[::-1]]
        case dict():
            return [dict(list(node.items())[1:])]
    return [0, "add"]
