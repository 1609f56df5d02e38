"""Naming the variable that leaks. Without this folder, a finding names only the growing part.

`probe.py` runs in every process. When that process grows, it takes a `census.py` of what `roots.py`
leads to, and `trends.py` compares the censuses. `copies.py` finds copy-on-read. The monitor gathers
what the probes have found, and `diagnosis.py` words it.
"""
