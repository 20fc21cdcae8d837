import shutil
import subprocess

import pytest

from tests.support.servers import serving, wait_until


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("schemathesis"), reason="needs the schemathesis command")
def test_schemathesis_finds_no_server_error(model_folder, small, tmp_path):
    flags = *small, "--max-model-len", 256
    with serving(model_folder, *flags, rigged=False, OMP_NUM_THREADS="1") as server:
        options = "--checks not_a_server_error --seed 0 --max-examples 300 --request-timeout 120"
        options += " --suppress-health-check all --generation-database none"
        command = ["schemathesis", "run", f"{server.url}/openapi.json", *options.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        wait_until(server.is_idle)
        answered = server.metric("e2e_request_latency_seconds_count")
        print(done.stdout, f"{answered:.0f} requests reached the model")
        assert done.returncode == 0 and answered > 100 and "Traceback" not in server.log
