"""The wheel holds everything that training needs."""

import os
import subprocess
import sys


def test_the_built_wheel_trains_outside_the_checkout(project, root):
    def run(*command, **options):
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", str(root))
    (wheel,) = (project.folder / "dist").iterdir()
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", str(wheel))
    environment = os.environ | {"PYTHONPATH": str(project.folder / "site")}
    assert str(project.folder) in run(sys.executable, "-c", "import ftcli; print(ftcli.__file__)", env=environment)
    run("site/bin/ftcli", "train", project.save(), env=environment)
    assert (project.output / "model/model.safetensors").is_file()
