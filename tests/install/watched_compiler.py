"""Installed as `g++` by scaffold.WatchedCompiler, beside its log."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time

folder = os.path.dirname(sys.argv[0])
command = [shutil.which("c++"), *sys.argv[1:]]
if "-c" not in command:
    os.execv(command[0], command)


def record(kind, **facts):
    with open(os.path.join(folder, "log"), "a") as log:
        log.write(json.dumps({"kind": kind, **facts}) + "\n")


source = next(word for word in command if word.endswith(".cpp"))
record("start", source=os.path.basename(source), pid=os.getpid())
while os.path.exists(os.path.join(folder, "hold")):
    time.sleep(0.02)
status = subprocess.call(command)
record("end", peak=1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
