"""Runs a function in a forked child."""

import multiprocessing

fork = multiprocessing.get_context("fork")


def in_child(work):
    results = fork.SimpleQueue()
    child = fork.Process(target=lambda: results.put(work()))
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
    return results.get()
