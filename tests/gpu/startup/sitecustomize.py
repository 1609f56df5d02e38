"""Python runs this at the start of every process that has this folder on its PYTHONPATH."""

import json
import os
import re
import sys

# A fork server outlives the test that starts it, and its jobs run this file themselves.
is_server = re.search("forkserver import|resource_tracker import", " ".join(sys.orig_argv))
if not (is_server and __name__ == "sitecustomize"):
    if card := os.environ.get("SIMULATED_GPU"):
        import simulated_gpu

        simulated_gpu.plug_in(simulated_gpu.Card(**json.loads(card)))
    if os.environ.get("FORBID_SYNCS"):
        import sync_free_steps

        sync_free_steps.enforce()
