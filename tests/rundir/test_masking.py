import json
import shlex
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchx_prof.rundir.facts import command_text
from torchx_prof.rundir.manifest import new_manifest
from torchx_prof.rundir.masking import masked

# Each `§` stands for the credential.
SECRETS = [
    "train.py --token § --lr 3",
    "train.py --api-key=§ --lr 3",
    "train.py --hf_token § --wandbApiKey § -password § --key §",
    "env HF_TOKEN=§ AWS_SECRET_ACCESS_KEY=§ PGPASSWORD=§ WANDB_API_KEY_2=§ python train.py",
    "train.py wandb.key=§ ++db.password=§ +hub.auth=§ lr=3",
    "train.py --db postgres://me:§@host:5432/runs --from=https://x-access-token:§@example.com/a/b",
    "train.py --data https://example.com/a?part=1&sig=§&b=2",
    "train.py --env=A=1,HF_TOKEN=§,B=2",
    "curl -u me:§ --secret-value §",
]
HARMLESS = [
    "train.py --tokenizer gpt2 --max-tokens 100 --num-keys 4 --tokens-per-step=4096 --monkey 1",
    "train.py --pad-token [PAD] --eos_token=</s> --sort-key loss data.text_key=body --key-dim 64",
    "train.py --token-file /run/token --password-env DB --token_budget 5 --author me --passes 2",
    "train.py --use-auth-token --lr 3 --use_auth_token True --no-auth data.txt api_key=null",
    "train.py --revision 60a0c18e60a0c18e60a0c18e60a0c18e60a0c18e --model hf_bert --task sk-learn",
    "train.py s3://bucket/key/a@1 http://host:8080/a@b ssh://git@example.com/a -u",
]
SHAPES = [
    prefix + "a1B2" * 9
    for prefix in (
        "hf_",
        "ghp_",
        "github_pat_",
        "glpat-",
        "sk-",
        "sk-ant-",
        "nvapi-",
        "xoxb-",
        "eyJabcdefgh.",
    )
]
SHAPES[-1] += ".c2ln"
SHAPES.append("AKIA" + "A1B2" * 4)


def in_shell(words, depth):
    for _ in range(depth):
        words = ["bash", "-c", f"cd /x && {shlex.join(words)}; echo done"]
    return words


@pytest.mark.parametrize("line", SECRETS)
def test_only_the_credential_is_masked(line):
    typed, expected = line.replace("§", "hunter2"), line.replace("§", "***")
    assert masked(typed.split()) == expected.split()
    assert masked(["bash", "-lc", f"{typed} && echo done"])[2] == f"{expected} && echo done"


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("secret", ["hunter two", "hunter;two", "hunter'two", 'hunter"two', "hunter,two"])
@pytest.mark.parametrize("form", ["--token §", "--password=§", "wandb.key=§", "HF_TOKEN=§"])
def test_a_credential_that_needs_quotes_is_masked_whole(form, secret, depth):
    words = ["env", *(word.replace("§", secret) for word in form.split()), "--lr", "3"]
    text = " ".join(masked(in_shell(words, depth)))
    assert "hunter" not in text and "two" not in text and "--lr 3" in text


@pytest.mark.parametrize(
    "text",
    [
        'HF_TOKEN="hunter two" python train.py',
        "export WANDB_API_KEY='hunter two'; python train.py",
        "python train.py --token \\\n  hunter",
        'srun bash -c "python train.py --token \\"hunter two\\""',
        'python train.py --config \'{"api_key": "hunter two", "lr": 3}\'',
        "python train.py 'wandb={key:hunter,project:a}'",
        "curl -H 'Authorization: Bearer hunter' -H 'X-Api-Key: two' example.com; python train.py",
        'run(["python", "train.py", "--token", "hunter"]); login(token="two")',
        "git clone https://me:hunter@two@example.com/a; python train.py",
    ],
)
def test_inside_a_script(text):
    script = masked(["bash", "-c", text])[2]
    assert "hunter" not in script and "two" not in script and "train.py" in script


@pytest.mark.parametrize("token", SHAPES, ids=lambda token: token[:7])
def test_a_token_is_known_by_its_shape(token):
    words = [token, f"--from={token}", "-c", f"echo {token} | login"]
    assert masked(words) == ["***", "--from=***", "-c", "echo *** | login"]


def test_a_wandb_key_is_masked_after_login():
    assert masked(["wandb", "login", "a1" * 20]) == ["wandb", "login", "***"]


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("line", HARMLESS)
def test_other_arguments_stay(line, depth):
    words = in_shell(line.split(), depth)
    assert masked(words) == words


def test_nsys_arguments_are_masked_too():
    manifest = new_manifest("id", "name", 1, {"nsys_args": ["--env-var=HF_TOKEN=hunter2"]}, {})
    assert manifest["options"] == {"nsys_args": ["--env-var=HF_TOKEN=***"]}


@pytest.mark.parametrize("unit", ["a", "a=", "'", "key='", "://a:", "--token ", '"\\', "\U0001f600"])
def test_a_long_command_is_cut_quickly_and_still_tells_a_change(unit):
    began = time.process_time()
    texts = [command_text({"": ["python", unit * (50_000 // len(unit)), end]}) for end in "ab"]
    assert time.process_time() - began < 10
    assert texts[0] != texts[1] and len(json.dumps(texts[0])) < 100_000


@given(st.lists(st.lists(st.sampled_from([*"'\"\\ \n;=#a@:", "--token", "key", "-c"])).map("".join)))
def test_any_command_can_be_masked(words):
    assert len(masked(words)) == len(words)
