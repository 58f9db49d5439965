"""Python runs this at its start, so a whole command gets the simulated GPU, with any processes that it starts."""

import os

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    from fake_cuda import simulator, without_triton

    simulator.install(gpus=int(os.environ["FAKE_GPUS"]))
    without_triton.install()
