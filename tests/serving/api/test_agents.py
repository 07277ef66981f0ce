"""Claude Code, Codex and OpenCode, set up as docs/agents.md says.

Each runs in a network namespace that has only loopback.
"""

import asyncio
import itertools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from serving.errors import corrupt
from serving.routing import service
from tests.models import ROOT, shared
from tests.serving.api.scripted import Worker, deploy, text_of

TASK = "Run the probe"
PROBE = "echo probe-$((6 * 7))"
# The command, what makes it resume its session, and the calls that the model makes, one a reply.
AGENTS = {
    "claude": (
        ". ./settings.sh && exec claude --allowedTools=Bash -p",
        "--continue",
        {
            "ToolSearch": {"query": "select:NotebookEdit", "max_results": 1},
            "Bash": {"command": PROBE},
        },
    ),
    "codex": (
        "exec codex exec --skip-git-repo-check -s danger-full-access",
        "resume --last",
        {"exec_command": {"cmd": PROBE}},
    ),
    "opencode": (
        "exec opencode run --title probe",
        "--continue",
        {"bash": {"command": PROBE, "description": "d"}},
    ),
}
SETTINGS = {"sh": "settings.sh", "toml": ".codex/config.toml", "json": "opencode.json"}


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_retries_runs_a_tool_and_extends_its_prompt(agent, tmp_path):
    folder = os.environ.get("AGENTS_PATH")
    if not folder:
        pytest.skip("needs AGENTS_PATH, a folder with claude, codex and opencode")
    home = tmp_path / "home"
    model = tmp_path / "model"
    (home / ".codex").mkdir(parents=True)
    for language, name in SETTINGS.items():
        (home / name).write_text(
            re.search(f"```{language}\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)[1]
        )
    model.mkdir()
    (model / "tokenizer.json").symlink_to(ROOT / "tests/reference/scripted/tokenizer.json")
    (model / "chat_template.jinja").symlink_to(shared("glm5/GLM-5.2/chat_template.jinja"))
    path = os.pathsep.join([os.path.abspath(folder), os.environ["PATH"]])
    inside = [sys.executable, "-m", __name__, agent, model]
    subprocess.run(
        [
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
            *inside,
        ],
        env={"PATH": path, "HOME": str(home), "GLM_JAX_API_KEY": "the-key"},
        cwd=ROOT,
        check=True,
    )


class Script(Worker):
    """Fails during its first thought, then gives the replies in turn, slowly enough for pings."""

    def __init__(self, replies):
        super().__init__("decode", 2**20)
        self.replies = ["A doomed thought. " * 4, *replies]
        self.step = 4

    async def outputs(self, request):
        self.say(self.replies[len(self.requests) - 1])
        num_failures = 1 if len(self.requests) == 1 else 0
        self.fail_at(8, corrupt(), times=num_failures)
        async for output in super().outputs(request):
            await asyncio.sleep(3 * service.KEEP_ALIVE)
            yield output


def spell(tool, arguments):
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        for key, value in arguments.items()
    )
    return f"A sound thought.</think>I call it.<tool_call>{tool}{pairs}</tool_call>"


async def run(command):
    process = await asyncio.create_subprocess_shell(
        command, cwd=Path.home(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), 240)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, output
    return output.decode()


async def main(agent, model):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    service.KEEP_ALIVE = 0.01
    command, resume, calls = AGENTS[agent]
    replies = [
        *itertools.starmap(spell, calls.items()),
        "Seen.</think>It is done.",
        "Easy.</think>You are welcome.",
    ]
    decode = Script(replies)
    async with deploy(
        Worker("prefill", 2**20), decode, model_path=model, api_keys=("the-key",), port=30000
    ):
        assert "It is done." in await run(f"{command} '{TASK}'")
        assert "You are welcome." in await run(f"{command} {resume} Thanks")
    failed, *prompts = (text_of(request.prompt) for request in decode.requests)
    assert prompts[0] == failed
    assert TASK in failed
    assert len(prompts) == len(replies)
    for number, (earlier, later) in enumerate(itertools.pairwise(prompts)):
        assert later.startswith(earlier + replies[number]), (
            f"prompt {number + 1} does not extend the last"
        )
    assert "probe-42" in prompts[-1]
    assert "doomed" not in prompts[-1]
    assert agent != "claude" or '<tool_response><tools>\n{"name": "NotebookEdit"' in prompts[1]


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
