"""Third-party programs for slow tests, installed apart from the project's own environment."""

import subprocess
import sys
import sysconfig
from pathlib import Path

UV = str(Path(sys.executable).with_name("uv"))


def install(folder, *requirements, beside_project=False):
    """A Python that has `requirements` and, if `beside_project`, PyTorch and transformers from this one."""
    subprocess.run(
        [UV, "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder], check=True
    )
    python = str(Path(folder, "bin", "python"))
    subprocess.run([UV, "pip", "install", "--quiet", "--python", python, *requirements], check=True)
    if beside_project:
        (packages,) = Path(folder).glob("lib/*/site-packages")
        (packages / "project.pth").write_text(sysconfig.get_path("purelib"))
    return python
