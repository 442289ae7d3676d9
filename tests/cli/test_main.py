import subprocess
import sys

from labs import EXAMPLE
from typer.testing import CliRunner

from zerolab.cli.main import app


def test_a_command_imports_no_other():
    script = (
        "import sys; from zerolab.cli.main import app;"
        "app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "plan", EXAMPLE], text=True)
    loaded = {name for name in output.split() if name.startswith("zerolab.cli.")}
    assert loaded == {"zerolab.cli.main", "zerolab.cli.output", "zerolab.cli.plan"}


def test_help_lists_every_command_and_a_typo_gets_the_nearest():
    listed = CliRunner().invoke(app, ["--help"], catch_exceptions=False).stdout
    assert all(f"\n  {name}  " in listed for name in ("report", "drift schedule", "sandbox"))
    typo = CliRunner().invoke(app, ["reprot"])
    assert (typo.exit_code, "Did you mean 'report'" in typo.stderr) == (2, True)
