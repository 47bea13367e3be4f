"""Runs an exported module in Node."""

import json
import shutil
import subprocess

import pytest

import charrnn

needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node")


def evaluate_in_node(model, *expressions):
    """The expressions run inside the module, so they can also use its private names."""
    source = charrnn.export(model, "model.mjs").read_text("utf-8")
    script = f"{source}console.log(JSON.stringify([{', '.join(expressions)}]))"
    output = subprocess.check_output(["node", "--input-type=module"], input=script.encode())
    return json.loads(output)
