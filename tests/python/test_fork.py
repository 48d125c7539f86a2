"""A forked child can use a sampler, unless the fork interrupted a call on it."""

import subprocess
import sys

# In a process of its own, so that no other test's threads or CUDA context are forked.
SCRIPT = """
import os, signal, sys, threading
import numpy as np
import nextok

busy, idle = nextok.Sampler(50_000, 8), nextok.Sampler(50_000, 8)
logits, slots = np.zeros((8, 50_000), np.float32), list(range(8))
for sampler in (busy, idle):
    sampler.start_many(slots)
    out = sampler.sample(logits, slots)

def in_child(sampler):
    if os.fork() == 0:
        signal.alarm(20)
        try:
            print(len(sampler.sample(logits, slots).tokens), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

def keep_sampling():
    while running:
        busy.sample(logits, slots, out=out)

# With no forced switches, this thread runs only while the other is in a call.
sys.setswitchinterval(1000)
running = True
thread = threading.Thread(target=keep_sampling)
thread.start()
in_child(busy)
in_child(idle)
running = False
thread.join()
in_child(busy)
"""


def test_a_fork_during_a_call_gives_an_error_and_no_hang():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    interrupted, *others = run.stdout.splitlines()
    assert "forked while another thread was in a call" in interrupted
    assert others == ["8", "8"]
