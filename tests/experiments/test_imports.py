import subprocess
import sys


def list_imported_modules(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {code}"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_package_import_excludes_hydra_wandb_and_matplotlib():
    assert not {"hydra", "wandb", "matplotlib"} & list_imported_modules("import sb3_qext")


def test_help_does_not_import_wandb_or_matplotlib():
    loaded = list_imported_modules("from sb3_qext.experiments.cli import run_command; run_command(['train', '--help'])")
    assert "hydra" in loaded
    assert not {"wandb", "matplotlib"} & loaded
