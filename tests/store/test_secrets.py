import random
import shlex
import string

import pytest

from tracetui.job.secrets import (
    mask_command,
    mask_setting,
    mask_text,
    mask_value,
    without_literal_secrets,
)

WORD = "hunter2"  # nothing but its place gives it away


@pytest.mark.parametrize(
    "arguments",
    [
        "--token {}",
        "--token_hf {}",
        "--key_wandb={}",
        "--tokenHub {}",
        "--hfkey {}",
        "--api_key_prod {}",
        "--token-for-upload {}",
        "--tokens_hf {0} {0}",
        "--api-keys {0} {0} {0} --lr 1",
        "--api-keys={0} {0}",
        "--api-key {0} {0}",
        "logger.key_wandb={}",
        "logger.api_keys='[{0}, {0}]'",
        "bash -c 'python t.py --api-keys {0} {0} && echo --key_wandb {0}'",
        """--config '{{"api_keys": ["{0}", "{0}"]}}'""",
        "--api-key={}",
        "--hf_token {} --lr 0.1",
        "--hubToken={}",
        "--access-tokens {}",
        "--password '{0} {0}'",
        "wandb.key={}",
        "+logger.wandb.api_key={}",
        "WANDB.KEY {}",
        "--set wandb.key={}",
        "--set 'db.password={0} {0}'",
        "--aws-access-key-id {}",
        "--client-secret {}",
        "env PGPASSWORD={} python t.py",
        "bash -c 'HF_TOKEN={} python t.py'",
        "bash -lc 'cd x && python t.py --token {}; echo done'",
        """bash -c 'export MY_SECRET="{0} {0}"; python t.py'""",
        """bash -c "python t.py --token '{0} {0}'" """,
        r"""bash -c 'sh -c "python t.py --token \"{0} {0}\""'""",
        "bash -c 'wandb login {} && python t.py'",
        "wandb login {}",
        "curl -u me:{} example.org",
        "bash -c 'curl -u me:{} example.org'",
        "--data https://me:{}@example.org/x",
        "--data=s3://me:{0}/{0}@bucket/x",
        "--data 'postgres://me:a@{}@example.org/x'",
        "--data 'https://example.org/x?sig={}&v=2'",
        "--header 'Authorization: Bearer {}'",
        "--header 'X-Api-Key: {}'",
        """--config '{{"lr": 0.1, "api_key": "{}"}}'""",
        """--config='{{"wandb": {{"token":"{}"}}}}'""",
        "--notify https://hooks.slack.com/services/T0/B0/{}",
    ],
)
def test_a_secret_is_known_by_its_place(arguments):
    shown = mask_command(shlex.split("run " + arguments.format(WORD)))
    assert WORD not in shown and "***" in shown


@pytest.mark.parametrize(
    "command",
    [
        "python train.py --lr 0.1 --max-tokens 512 --tokenizer gpt2 --pad-token-id 50256",
        "python train.py --eos-token '</s>' --key-dim 64 --num_key_value_heads=8 --text-key body",
        "python train.py --max_tokens 5 --tokenizer x --token_dropout 0.1 --token_type bpe",
        "python train.py --key_column text --tokens_per_batch 4096 --token_noise 0.1 --keyframes a",
        "python train.py --use-auth-token --seed 3 --token-file /etc/hub/token",
        "python -u train.py --model deepseek-ai/DeepSeek-R1-Distill-Qwen-32B",
        "python train.py --class Qwen2VLForConditionalGeneration XLMRobertaForMaskedLM",
        "python train.py --model meta-llama/Meta-Llama-3.1-8B-Instruct-GPTQ-INT4",
        "python train.py --out /scratch/runs/2025-01-02_lr3e-4_bs64_seed1/checkpoint-12000",
        "python train.py --revision " + "0a1b2c3d4e" * 4,
        "python train.py --model hub/models--gpt2/snapshots/" + "0a1b2c3d4e" * 4,
        "torchrun --nproc-per-node=8 --rdzv-endpoint=node1:29500 secret_model.py fit",
        "python make_token.py data --url https://example.org:8080/a@b",
        "bash -c 'source env.sh && python train.py task=sk-learn model.dropout=0.1'",
    ],
)
def test_an_ordinary_command_can_still_be_pasted(command):
    assert mask_command(shlex.split(command)) == command


@pytest.mark.parametrize("rest", ["train.py", "fit", "lr=0.1", "--lr 0.1", "./data"])
def test_what_follows_a_secret_stays(rest):
    assert mask_command(["run", "--token", WORD, *rest.split()]) == f"run --token '***' {rest}"


def test_only_the_secret_goes():
    script = f"HF_TOKEN={WORD} python t.py --key {WORD} --lr 0.1"
    shown = shlex.split(mask_command(["bash", "-c", script]))
    assert shown == ["bash", "-c", "HF_TOKEN=*** python t.py --key *** --lr 0.1"]


@pytest.mark.parametrize(
    "prefix", ["hf_", "ghp_", "github_pat_", "sk-proj-", "glpat-", "xoxb-1-", "AKIA"]
)
def test_a_well_known_token_needs_no_name(prefix):
    assert mask_text(f"use {prefix}{'EXAMPLE2' * 2} here") == "use *** here"


@pytest.mark.parametrize(
    ("alphabet", "length"),
    [
        ("0123456789abcdef", 40),
        (string.ascii_letters + string.digits, 24),
        (string.ascii_letters, 34),
        (string.ascii_lowercase + string.digits, 32),
        (string.ascii_letters + string.digits + "+/", 40),
        (string.ascii_letters + string.digits + "-_", 43),
    ],
)
def test_random_text_needs_no_name(alphabet, length):
    source = random.Random(0)
    keys = ["".join(source.choices(alphabet, k=length)) for _ in range(500)]
    assert sum(mask_text(key) == "***" for key in keys) >= 0.97 * len(keys)


def test_the_value_of_a_secret_variable_is_masked_wherever_it_went(monkeypatch, tmp_path):
    monkeypatch.setenv("HUB_TOKEN", "correct horse")
    monkeypatch.setenv("SSH_KEY", str(tmp_path))
    assert mask_command(["run", "--with", "correct horse"]) == "run --with '***'"
    assert mask_text(str(tmp_path)) == str(tmp_path)


def test_variables_are_masked_by_name_and_by_value():
    assert mask_setting("TORCH_HUB_TOKEN", WORD) == "***"
    assert mask_setting("TORCH_MIRROR", f"https://me:{WORD}@example.org") == (
        "https://***@example.org"
    )
    assert mask_setting("NCCL_ALGO", "Ring") == "Ring"


def test_hyperparameters_are_masked_at_any_depth():
    given = {"betas": [0.9, 0.99], "log": {"api_key": WORD, "password": 1234, "every": 10}}
    shown = {"betas": [0.9, 0.99], "log": {"api_key": "***", "password": "***", "every": 10}}
    assert mask_value("config", given) == shown


def test_source_hashes_alike_whatever_its_passwords():
    source = 'password = "{0}"\nurl = "db://me:{0}@h"\napi_key: {0}\nkey = self.k({1})\n'

    def cleaned(*values):
        return without_literal_secrets(source.format(*values).encode())

    assert cleaned("one", "x") == cleaned("two", "x") != cleaned("one", "y")


def test_an_override_of_a_bare_name_is_masked():
    assert "swordfish" not in mask_command(["train", "--set", "token", "swordfish"])
    assert mask_command(["train", "--set", "unit", "words"]) == "train --set unit words"
