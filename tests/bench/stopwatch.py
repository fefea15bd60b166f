"""Times commands in turns, after one run of each to warm up: `stopwatch.py RUNS '{"NAME": "COMMAND"}'`."""

import json
import subprocess
import sys
import time


def seconds(command: str) -> float:
    start = time.monotonic()
    ran = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if ran.returncode:
        sys.exit(f"{command} exits {ran.returncode}:\n{ran.stdout[-2000:]}")
    return time.monotonic() - start


commands = json.loads(sys.argv[2])
rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(int(sys.argv[1]) + 1)]
print(json.dumps({name: [times[name] for times in rounds[1:]] for name in commands}))
