"""Runs `gradkv plan`."""

import json

from program import run


def _run(arguments, gpus, optimizer):
    return run("plan", *arguments, "--gpus", gpus, "--optimizer", optimizer)


def text(*arguments, gpus=4, optimizer="adam"):
    done = _run(arguments, gpus, optimizer)
    assert (done.returncode, done.stderr) == (0, ""), done
    return done.stdout


def plan(*arguments, **options):
    return json.loads(text(*arguments, "--json", **options))


def refusal(*arguments, gpus=4, optimizer="adam"):
    done = _run(arguments, gpus, optimizer)
    assert (done.returncode, done.stdout) == (2, ""), done
    return done.stderr
