import runpy

import numpy as np
from helpers.subprocesses import run_python

RUN_SCRIPT_CODE = (
    "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def test_asian_option_example(device, project_root, tmp_path):
    script = project_root / "examples/asian_option.py"
    stdout = run_python(
        RUN_SCRIPT_CODE, script, "--device", device.name, "--plot", tmp_path / "plot.png"
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    lines = [line.strip() for line in stdout.splitlines()]
    final_lines = [lines[5], lines[11]]
    assert all(line in (project_root / "docs/qmc.md").read_text() for line in final_lines)
    (pseudo, pseudo_error), (quasi, quasi_error) = (
        map(float, x.split()[-3::2]) for x in final_lines
    )
    assert abs(pseudo - quasi) < 3 * pseudo_error and quasi_error < pseudo_error / 50

    paths = runpy.run_path(script)["compute_principal_components"]("cpu").numpy()
    times = np.arange(1, 65) / 64
    np.testing.assert_allclose(paths.T @ paths, np.minimum.outer(times, times), atol=1e-13)
