import pytest

from torchx_prof import Profile, RunFailed
from torchx_prof.nsys import fit as nsys_fit
from torchx_prof.plan.nsys_flags import nsys_flags

PROFILE = Profile()
FLAGS = nsys_flags(PROFILE, metrics=True)


def test_every_fitted_flag_is_one_that_the_real_nsys_has(nsys, old_nsys, tmp_path):
    new, old = (nsys_fit.known_flags(program, tmp_path) for program in (nsys, old_nsys))
    assert nsys_fit.fit(FLAGS, new, PROFILE) == FLAGS
    assert set(nsys_fit.fit(FLAGS, old, PROFILE)) <= old
    assert set(nsys_fit.fit(FLAGS, old, PROFILE)) ^ set(FLAGS) == {
        "gpu-metrics-device",
        "gpu-metrics-devices",
        "cuda-event-trace",
    }


def test_the_environment_stays_out_where_nsys_has_a_flag_for_it():
    env = {"HF_TOKEN": "x", "WANDB_API_KEY": "x", "TOKENIZERS_PARALLELISM": "x", "EMPTY_SECRET": ""}
    assert nsys_fit.exposed_credentials(nsys_fit.fit(FLAGS, FLAGS, PROFILE), env) == [
        "HF_TOKEN",
        "WANDB_API_KEY",
    ]
    fitted = nsys_fit.fit(FLAGS, [*FLAGS, "discard-environment"], PROFILE)
    assert (fitted["discard-environment"], nsys_fit.exposed_credentials(fitted, env)) == ("true", [])


def test_only_the_jobs_own_gpu_gives_the_reason(tmp_path):
    (program := tmp_path / "nsys").write_text(
        "#!/bin/sh\necho 'Possible --gpu-metrics-devices values are:\n\t2: Hopper | H200 PCI[0000:65:00.0]\n"
        "Some GPUs are not supported:\n\tHopper | H200 PCI[0000:17:00.0] - Already under profiling\n"
        "\tHopper | H200 PCI[0000:2a:00.0] - Not supported: MIG enabled'"
    )
    program.chmod(0o755)
    assert nsys_fit.metrics_devices(str(program), FLAGS, ["00000000:65:00.0"], tmp_path) == "2"
    with pytest.raises(RunFailed, match="turn MIG off"):
        nsys_fit.metrics_devices(str(program), FLAGS, ["00000000:2A:00.0"], tmp_path)


@pytest.mark.parametrize(("own", "rate"), [("", "1000"), ("--gpu-metrics-frequency=50", "50")])
def test_the_collector_samples_at_one_kilohertz_unless_told(own, rate):
    assert nsys_flags(Profile(nsys_args=own), metrics=True)["gpu-metrics-frequency"] == rate
    assert "gpu-metrics-frequency" not in nsys_flags(Profile(nsys_args=own), metrics=False)
