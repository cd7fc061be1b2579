"""What is saved of a run's settings: all that the libraries read, and no secret."""

import json
import shlex

import pytest

from allreduce_bench.host import variables
from allreduce_bench.host.redaction import redact_command_line, redact_value
from allreduce_bench.host.settings import own_settings
from tests.support.running import in_process, read_rows, run

SECRETS = ["hunter2", "48151623", "ghp_16C7e42F292c6912E7710c838347Ae178B4a", "two words"]


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("name", ["NCCL_PLUGIN_PWD", "NCCL_IB_LOGIN", "OMPI_MCA_btl_pin", "GH_PAT"])
def test_a_value_that_is_not_known_to_be_a_setting_is_saved_as_a_digest(name, secret):
    def saved(value):
        return variables.recorded({name: value, variables.VARIED: name})[name]

    assert secret not in saved(secret) and saved(secret) != saved(f"{secret}x")


@pytest.mark.parametrize(
    "setting",
    [
        *("NCCL_ALGO=allreduce:tree", "NCCL_IB_HCA==mlx5_0,mlx5_1", "UCX_TLS=rc,sm", "NAP=0.02"),
        *("NCCL_BUFFSIZE=8388608", "NCCL_NEW_KNOB=16", "FI_EFA_USE_DEVICE_RDMA=true", "CHUNK=64K"),
        *(
            "I_MPI_ADJUST_BCAST=1:0-99;3",
            "MPIR_CVAR_BCAST_INTRA_ALGORITHM=smp",
            "OMPI_MCA_pml=^ucx",
        ),
    ],
)
def test_a_setting_is_saved_as_it_is(setting):
    name, _, value = setting.partition("=")
    assert redact_value(name, value) == value


def test_a_login_in_a_url_is_not_saved():
    assert "pw" not in redact_value("XLA_FLAGS", "--xla_dump_to=https://me:pw@host/")
    assert "pw" not in redact_command_line(["--model", "https://me:pw@host/"])


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    "form",
    [
        *("-x GH_PAT={}", "-genv GH_PAT {}", "-env GH_PAT={}", "--mca plugin_pwd {}", "env PAT={}"),
        *("--export=PAT={}", "--plugin-login {}", "--bind-to none {}", "-x A=1 -x PAT={}", "'{}"),
    ],
)
def test_no_secret_in_the_arguments_for_mpirun_is_saved(form, secret):
    text = form.format(shlex.quote(secret))
    for words in ([f"--mpi-args={text}"], ["--mpi-args", text], ["--vary", f"PAT=1,{secret}"]):
        assert not any(part in redact_command_line(words) for part in secret.split())


def test_the_settings_in_a_command_line_are_saved_as_they_were_typed():
    mpi = "--bind-to core --map-by ppr:8:node -x PATH -x NCCL_ALGO=Ring --mca pml ucx --tag-output"
    words = ["--vary", "NCCL_PROTO=,LL,Simple", f"--mpi-args={mpi}", "--label", "a=b c", "-np", "2"]
    assert shlex.split(redact_command_line(words)) == words


@pytest.mark.parametrize("typed", ["--vary GH_PAT=hunter2", "--sizes 4 GH_PAT=hunter2"])
def test_nor_does_a_refusal_quote_one(tmp_path, typed):
    (tmp_path / "f.json").touch()
    assert "GH_PAT" in in_process(*typed.split(), "--json", tmp_path / "f.json").error()
    assert "hunter2" not in (tmp_path / "f.json").read_text()


def test_but_our_own_advice_is_left_whole():
    assert '--mpi-args="--bind-to none"' in in_process("--mpi-args", "-x", "A=1").error()


def test_the_libraries_files_are_read_and_the_environment_outranks_them(tmp_path, monkeypatch):
    (tmp_path / ".nccl.conf").write_text(
        "# NCCL_NET=IB\nNCCL_ALGO=Tree\nNCCL_PROTO=LL\nNCCL_PLUGIN_PWD=hunter2\n"
        f"NCCL_TOPO_FILE={tmp_path}/topo.xml\n"
    )
    (tmp_path / "ucx.conf").write_text("UCX_TLS = tcp\r\n")
    (tmp_path / "user").write_text("pml = ob1\n--mca btl 'self,tcp'\n")
    (tmp_path / "site").write_text("pml = ucx\nosc = ucx\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NCCL_PROTO", "Simple")
    seen = []
    for topology in ("<system/>", "<system version='1'/>"):
        (tmp_path / "topo.xml").write_text(topology)
        seen.append(own_settings([tmp_path / "user", tmp_path / "site"]))
    wanted = {"NCCL_ALGO": "Tree", "NCCL_PROTO": "Simple", "UCX_TLS": "tcp"}
    wanted |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_osc": "ucx"}
    for before, after in zip(*seen, strict=True):
        assert wanted.items() < before.items() and "NCCL_NET" not in before
        assert dict(before.items() ^ after.items()).keys() == {"NCCL_TOPO_FILE.digest"}
    assert "hunter2" not in repr(seen)


@pytest.mark.slow
def test_runs_with_other_parameter_files_are_kept_apart_and_no_output_has_a_secret(tmp_path):
    (tmp_path / "etc").mkdir()
    env = {"HOME": str(tmp_path), "OPAL_SYSCONFDIR": f"{tmp_path}/etc"}
    env["NCCL_PLUGIN_PWD"] = "hunter1"
    bench = "python -m allreduce_bench --backend mpi --sizes 4 --steps 2 --csv r.csv --json f.json"
    secrets = "--vary HF_TOKEN=hunter2,hunter3 --mpi-args='-x GH_PAT=hunter4'"
    printed = repr(run(f"{bench} {secrets}", env, tmp_path).ok())
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("btl_vader_eager_limit = 8192\n")
    (tmp_path / "etc/openmpi-mca-params.conf").write_text("btl_tcp_links = 2\n")
    run(bench, env, tmp_path).ok()
    in_process("report", tmp_path / "r.csv", "-o", tmp_path / "report.html").ok()
    first, second, third = (row["parameters"] for row in read_rows(tmp_path / "r.csv"))
    assert first != second and "eager_limit" not in first
    assert {"OMPI_MCA_btl_vader_eager_limit=8192", "OMPI_MCA_btl_tcp_links=2"} < {*third.split(";")}
    saved = [path.read_text() for path in tmp_path.iterdir() if path.is_file()]
    assert len(saved) == 4 and "hunter" not in "".join([printed, *saved])
    lines = (tmp_path / "r.csv.meta.jsonl").read_text().splitlines()
    campaigns = [json.loads(line)["campaign"] for line in lines]
    assert campaigns[0] == campaigns[1] != campaigns[2]
