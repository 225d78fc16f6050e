import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "local_fleet.py"


# The fixtures are here to skip the test where their programs are missing.
@pytest.mark.usefixtures("postgres", "temporal_server")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_one_command_serves_the_demo_on_a_fleet_and_cleans_up(ending):
    command = [sys.executable, SCRIPT, "--port=0", "--workers=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            url, token = re.search(r"(http://\S+)/#token=(\S+)", script.stdout.readline()).groups()
            worker = int(re.search(r"\d+", script.stdout.readline())[0])
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=url, headers=headers, timeout=None) as http:
                answer = http.post("/runs", json={"input": "Order 7 came broken"})
        finally:
            script.send_signal(ending)
    assert re.findall("event: (run.*)", answer.text) == ["run.started", "run.waiting_for_human"]
    assert script.returncode == 0
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
