"""Loaded into every process of a test's server, so that the test can meddle with them."""

import gc
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

CONTROLS = Path(os.environ["TOKENMILL_TEST_CONTROLS"])


def rig_engine():
    while (CONTROLS / "hold-start").exists():
        time.sleep(0.01)
    from tokenmill.engine.core import Engine

    step = Engine.step

    def controlled_step(engine):
        while (CONTROLS / "hold").exists():
            time.sleep(0.01)
        if (CONTROLS / "slow").exists():
            time.sleep(0.02)
        if (CONTROLS / "fault").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return step(engine)

    Engine.step = controlled_step
    watch_collections("engine")


def rig_rank():
    """A control such as "hang-2" acts on that rank, between two layers."""
    import torch.distributed as dist

    from tokenmill.engine.process import pulse
    from tokenmill.engine.ranks import joining, watcher
    from tokenmill.models.llama import DecoderLayer

    if (CONTROLS / "one-gpu").exists():
        joining.gpu_of = lambda first, local_rank: first
    if (CONTROLS / "impatient").exists():
        watcher.CPU_STALL_S = pulse.SILENCE_S = 4
    forward = DecoderLayer.forward

    def controlled_forward(*arguments, **options):
        rank = dist.get_rank() if dist.is_initialized() else 0
        while (CONTROLS / f"hang-{rank}").exists():
            time.sleep(0.01)
        if (CONTROLS / f"fault-{rank}").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return forward(*arguments, **options)

    DecoderLayer.forward = controlled_forward


def rig_server():
    """A `cache_salt` of "say:TEXT" makes the model write TEXT. Two others break a request."""
    from tokenmill.engine.visuals.frames import Frame
    from tokenmill.server.model import ServedModel
    from tokenmill.text.constraint import Constraint
    from tokenmill.text.stop_strings import StopStringFilter

    prepare, push, decode = ServedModel.prepare, StopStringFilter.push, Frame.decode

    def scripted_prepare(model, prompts, params, fields, **options):
        prepared = prepare(model, prompts, params, fields, **options)
        salt = fields.cache_salt or ""
        if salt.startswith("say:"):
            ids = model.text.tokenizer.encode(salt[4:], add_special_tokens=False)
            grammar = "start: " + " ".join(f"<[{token}]>" for token in ids)
        elif salt == "broken grammar":
            grammar = "start: nothing"
        else:
            return prepared
        return [replace(each, constraint=Constraint(grammar)) for each in prepared]

    def faulty_push(stops, piece, **options):
        return 1 / 0 if "broken text" in stops._stop_strings else push(stops, piece, **options)

    def controlled_decode(frame):
        (CONTROLS / "decoding").touch()
        while (CONTROLS / "hold-decoding").exists():
            time.sleep(0.01)
        return decode(frame)

    ServedModel.prepare, StopStringFilter.push = scripted_prepare, faulty_push
    Frame.decode = controlled_decode
    watch_collections("server")


def watch_collections(name):
    """On SIGUSR2, notes how many objects a full collection would visit, and how many not."""

    def note(*_):
        (CONTROLS / "partial").write_text(f"{len(gc.get_objects())} {gc.get_freeze_count()}")
        (CONTROLS / "partial").rename(CONTROLS / f"objects-{name}")

    signal.signal(signal.SIGUSR2, note)


if "tokenmill.engine.process.child" in sys.orig_argv:
    rig_engine()
    rig_rank()
elif "tokenmill.engine.ranks.follower" in sys.orig_argv:
    rig_rank()
elif "serve" in sys.orig_argv and "--nnodes" not in sys.orig_argv:
    rig_server()
