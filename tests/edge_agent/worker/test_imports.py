import subprocess
import sys


def test_a_worker_starts_without_what_few_jobs_need():
    code = "import sys, edge_agent.worker.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "edge_agent.worker.runs" in loaded
    assert not {"torch", "opacus", "edge_agent.secure", "edge_agent.attestation"} & set(loaded)
