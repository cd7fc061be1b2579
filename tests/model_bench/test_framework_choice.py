"""Which framework trains, decided before either loads."""

import pytest

from allreduce_bench.errors import BadInput
from model_bench import framework_choice
from model_bench.options import make_parser, settings_from

BOTH = {"keras", "torch"}


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    sources = {
        "in_torch.py": "from torch import nn",
        "in_keras.py": "def make():\n    import keras",
        "nets/__init__.py": "from .inner import make",
        "nets/inner.py": "import torchvision.models",
        "folder/config.json": "{}",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)

    def choose(flags, torchrun=False, installed=BOTH):
        monkeypatch.setattr(framework_choice, "runs_under_torchrun", lambda: torchrun)
        args = make_parser().parse_args(flags.split())
        settings = settings_from(args)
        return framework_choice.choose_framework(
            settings, bool(args.framework), installed
        ).framework

    return choose


@pytest.mark.parametrize(
    ("flags", "usually", "under_torchrun"),
    [
        ("", "keras", "torch"),
        ("--model smallcnn --backend torch-gloo", "keras", "torch"),
        ("--framework keras --model TinyGPT", "keras", "keras"),
        ("--framework torch", "torch", "torch"),
        ("--model VGG16", "keras", "keras"),
        ("--model a/b.keras", "keras", "keras"),
        ("--model in_keras:make", "keras", "keras"),
        *(
            (flags, "torch", "torch")
            for flags in (
                "--strategy fsdp",
                "--backend torch-nccl",
                *(f"--model {name}" for name in ("tinygpt", "gpt2", "owner/name", "folder")),
                *(f"--model {name}" for name in ("my.json", "in_torch:make", "nets:make")),
            )
        ),
    ],
)
def test_the_model_the_flags_and_the_launcher_decide(chosen, flags, usually, under_torchrun):
    assert (chosen(flags), chosen(flags, torchrun=True)) == (usually, under_torchrun)


def test_a_model_that_both_have_goes_where_it_can_run(chosen):
    assert chosen("--model TinyGPT", installed={"keras"}) == "keras"
    assert chosen("--model TinyGPT --xla") == "keras"


@pytest.mark.parametrize(
    "flag",
    [
        "--xla",
        "--overlap off",
        "--strategy sma",
        "--backend horovod",
        "--backend mpi",
        "--resize-schedule 1:2",
        "--model a.keras",
    ],
)
def test_what_only_keras_has_is_refused_by_name(chosen, flag):
    with pytest.raises(BadInput, match=f"{flag.removesuffix(' 1:2')} works only with Keras"):
        chosen(f"--framework torch {flag}")


@pytest.mark.parametrize("flag", ["--strategy fsdp", "--model owner/name"])
def test_and_so_is_what_only_torch_has(chosen, flag):
    with pytest.raises(BadInput, match=f"{flag} works only with PyTorch"):
        chosen(f"--framework keras {flag}")
