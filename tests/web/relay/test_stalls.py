import subprocess
import sys

from benchmarks.rig import ROOT

# In a process of its own, since the collector's state is the whole process's.
COUNT_FULL_COLLECTIONS = """
import gc
from tokenspool.web.relay.stalls import space_collections

for readers in (5000, 0):
    gc.collect()
    space_collections(readers)
    before = gc.get_stats()[2]["collections"]
    streams = [[] for _ in range(3_000_000)]
    print(gc.get_stats()[2]["collections"] - before)
    del streams
"""


def test_full_collections_pause_while_many_streams_are_open_and_resume_after():
    printed = subprocess.check_output([sys.executable, "-c", COUNT_FULL_COLLECTIONS], cwd=ROOT)
    crowded, empty = map(int, printed.split())
    assert crowded == 0 < empty
