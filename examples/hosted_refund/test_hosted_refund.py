import subprocess
import sys
from pathlib import Path


def test_it_says_everything_once_and_pays_once():
    script = Path(__file__).with_name("hosted_refund.py")
    assert subprocess.check_output([sys.executable, script], text=True).splitlines() == [
        "Sorry to hear that.",
        "[approving refund {'order_id': '7', 'cents': 2500}]",
        "[the turn failed with server_overloaded; already done: refund]",
        "Your $25 is on its way.",
        "Payments made: 1",
    ]
